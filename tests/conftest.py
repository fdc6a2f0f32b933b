import os

# Before JAX starts. Unoptimised code compiles much faster, and compiling is most of the suite.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0"
)
