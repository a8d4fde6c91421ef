"""A vLLM platform on which its wheel for NVIDIA GPUs runs on the CPU.

The engine, loaders, models, choice of kernels and compiler are vLLM's. Its Triton kernels run in Triton's interpreter,
and kernels.py has torch in place of the compiled ones.
"""

from vllm.platforms.cpu import CpuPlatform


def name():
    return f"{__name__}.StandIn"


class StandIn(CpuPlatform):
    simple_compile_backend = "eager"  # for the odd function that vLLM compiles on its own

    @classmethod
    def get_compile_backend(cls):
        return "inductor"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        """Unlike the CPU's own, this leaves the compiler and the forking of workers as they are on a GPU."""
        config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        config.scheduler_config.async_scheduling = False
        config.compilation_config.cudagraph_capture_sizes = config.compilation_config.compile_sizes = []
        config.kernel_config.enable_jit_warmup = False  # the interpreter compiles nothing
        config.compilation_config.inductor_compile_config["fallback_by_default"] = True  # and inductor no C++
        # These are made of compiled kernels.
        config.compilation_config.custom_ops, passes = ["none"], config.compilation_config.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False
