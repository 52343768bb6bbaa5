"""The C extension. It uses the stable ABI, so one wheel serves every Python from 3.11."""

from setuptools import Extension, setup

NATIVE, PACKAGE = "kernels/native", "kernels/kvcairn_kernels"
PARTS = "packed", "stripe", "blocks", "gpu", "crc32c", "tls"

setup(
    ext_modules=[
        Extension(
            "kvcairn_kernels._native",
            sources=[f"{NATIVE}/{name}.c" for name in ("module", *PARTS)],
            depends=[f"{PACKAGE}/address.h", *(f"{NATIVE}/{name}.h" for name in PARTS)],
            include_dirs=[PACKAGE],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O3", "-Wall", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
