"""Small plans for the checks of kernels, allocators and hardware."""

from kvplan._units import TIB
from kvplan.spec.gpu import find_gpu
from kvplan.spec.launch.argv import parse_argv
from kvplan.spec.models import find_model
from kvplan.spec.releases import find_release
from kvplan.spec.server import Platform
from kvplan.spec.startup import start_server


def server_of(flags, model="DeepSeek-V3.2", release="1.0.1", gpu="H200"):
    platform = Platform(find_model(model), find_gpu(gpu), find_release(release), 4 * TIB)
    argv = ["--model-path", platform.model.name, *flags.split()]
    return start_server(parse_argv(argv, {}, platform.release), platform)


def named(checks, status):
    return [check.name for check in checks if check.status == status]


def the(checks, name):
    (check,) = (check for check in checks if check.name == name)
    return check
