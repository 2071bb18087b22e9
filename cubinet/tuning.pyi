from runtime.tuning import *  # noqa: F403
