from .equilibrium import Equilibrium as Equilibrium
from .equilibrium import NoEquilibrium as NoEquilibrium
from .equilibrium import UnstableEquilibrium as UnstableEquilibrium
from .examples import crowd as crowd
from .finite_player.gap import NashGap as NashGap
from .finite_player.simulation import Play as Play
from .finite_player.simulation import play as play
from .examples import SystemicRisk as SystemicRisk
