"""The design spaces of a matmul."""

from metasched.kinds.matmul.spaces.async_copy import AsyncFma, AsyncMma
from metasched.kinds.matmul.spaces.cpu_dot import CpuDot
from metasched.kinds.matmul.spaces.cpu_packed import CpuPacked
from metasched.kinds.matmul.spaces.cuda_cores import CudaCores
from metasched.kinds.matmul.spaces.gemv import Gemv
from metasched.kinds.matmul.spaces.hopper import Hopper
from metasched.kinds.matmul.spaces.quantized import QUANTIZED_SPACES
from metasched.spaces.base import Space

SPACES: tuple[Space, ...] = (Hopper(), AsyncMma(), AsyncFma(), Gemv(), CudaCores(), CpuPacked(), CpuDot())
SPACES += QUANTIZED_SPACES
