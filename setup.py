"""Compiles the .pyx files in cext/. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# Cython and mypy find `kvfold.cext` by its path, which the checkout does not have.
IMPORT_ROOT = Path("build/import-root")
IMPORT_ROOT.mkdir(parents=True, exist_ok=True)
if not (IMPORT_ROOT / "kvfold").is_symlink():
    (IMPORT_ROOT / "kvfold").symlink_to("../..")

# Table slots are read both as words and as structs, hence no strict aliasing.
FLAGS = ["-O3", "-g0", "-fno-strict-aliasing", *os.getenv("KVFOLD_CFLAGS", "").split()]
extensions = [
    Extension(
        ".".join(["kvfold", *source.with_suffix("").parts]), [str(source)], extra_compile_args=FLAGS
    )
    for source in sorted(Path("cext").rglob("*.pyx"))
]
setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=[str(IMPORT_ROOT)],
        compiler_directives={"language_level": 3, "cdivision": True, "auto_pickle": False},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
