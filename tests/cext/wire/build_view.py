"""Compiles batch_view.pyx beside its source. Only tests use it, so setup.py leaves it out."""

import os

from Cython.Build import cythonize
from setuptools import Distribution, Extension

if __name__ == "__main__":
    view = Extension(
        "tests.cext.wire.batch_view",
        ["tests/cext/wire/batch_view.pyx"],
        extra_compile_args=os.getenv("KVFOLD_CFLAGS", "").split(),
    )
    modules = cythonize(
        view, build_dir="build/cython", include_path=["build/import-root"], language_level=3
    )
    distribution = Distribution({"ext_modules": modules})
    distribution.get_command_obj("build_ext").inplace = True
    distribution.run_command("build_ext")
