from .base import Explorer as Explorer
from .base import View as View
from .base import counter as counter
from .base import menu as menu
from .base import notches as notches
from .base import slider as slider
from .networks import explore_training as explore_training
