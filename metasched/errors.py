"""The errors that metasched raises on purpose. Each message gives the cause and the remedy."""


class MetaschedError(Exception):
    """Base class. The CLI prints the message and exits with `exit_code`."""

    exit_code = 1


class InputError(MetaschedError, ValueError):
    """A workload, option or operand is not acceptable."""

    exit_code = 2


class TargetError(InputError):
    """The requested device is unknown or cannot be used on this machine."""


class DatabaseError(MetaschedError):
    """The database cannot be read or written."""


class NotADatabaseError(DatabaseError, InputError):
    """The path or URL does not lead to a database that this release can open."""

    exit_code = 2


class BundleError(NotADatabaseError):
    """A bundle is missing, damaged, or from a later release."""


class NotTunedError(MetaschedError, LookupError):
    """The database holds no working kernel for the workload and target."""


class BuildError(MetaschedError):
    """A kernel could not be compiled."""


class DeviceError(MetaschedError):
    """A call to the CUDA driver or to cuBLAS failed."""


class TuningError(MetaschedError):
    """A search could not run, or ended without a working kernel."""


class MachineError(TuningError):
    """The host, a device or the checker failed. It ends the run, and no kernel is blamed."""


class ToolchainError(MachineError, BuildError):
    """The machine could not compile a kernel that may well be sound."""


class LifecycleError(MetaschedError, RuntimeError):
    """A search strategy's methods were called out of order."""


def summary(error: BaseException, limit: int = 600) -> str:
    """One bounded line for a foreign exception, whose text can hold a whole program."""
    text = " ".join(str(error).split())
    if not isinstance(error, MetaschedError):
        text = f"{type(error).__name__}: {text}"
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
