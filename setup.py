"""The metadata is in pyproject.toml. This adds what it cannot say: configs/ is installed as mindllm/recipes."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["mindllm*"]), "mindllm.recipes"],
    package_dir={"mindllm": "mindllm", "mindllm.recipes": "configs"},
)
