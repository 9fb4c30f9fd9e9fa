from testbed.queues import *  # noqa: F403
