from runtime.torch import *  # noqa: F403
