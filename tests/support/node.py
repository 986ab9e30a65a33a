import asyncio
import subprocess

from tests.support.servers import PATIENCE


async def node(project, source):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec("node", "--input-type=module", "-e", source, cwd=project, **pipes)
    printed, errors = await asyncio.wait_for(process.communicate(), PATIENCE)
    assert process.returncode == 0, errors.decode()
    return printed.decode()
