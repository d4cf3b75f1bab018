from .calibration import Calibration as Calibration
from .common_noise import CommonNoisePosterior as CommonNoisePosterior
