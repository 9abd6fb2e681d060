"""usage: conda_create.py PREFIX SPEC...

Makes an environment from conda-forge on a machine with no conda client, using conda's own library.
"""

import asyncio
import os
import sys

import rattler


async def create(prefix: str, specs: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create(sys.argv[1], sys.argv[2:]))
    # rattler's threads can crash an interpreter that is shutting down in the ordinary way.
    os._exit(0)
