"""The spaces of a TIR function."""

from metasched.spaces.rules.generated import Rules
from metasched.spaces.rules.recorded import Recorded
from metasched.spaces.rules.unscheduled import Unscheduled

__all__ = ["Recorded", "Rules", "Unscheduled"]
