from runtime.collectives import *  # noqa: F403
