"""Servers for the sizing tests, from fields of `Flags`."""

from kvplan._units import MIB
from kvplan.spec.flags import Flags
from kvplan.spec.gpu import find_gpu
from kvplan.spec.models import find_model
from kvplan.spec.profile import Profile
from kvplan.spec.releases import find_release
from kvplan.spec.server import Platform
from kvplan.spec.startup import start_server


def started(model="DeepSeek-V3.2", gpu="H200", release="1.0.1", *, ram=None, profile=None, **flags):
    card = find_gpu(gpu)
    ram = ram or card.host_ram_mib * MIB
    platform = Platform(find_model(model), card, find_release(release), ram, profile or Profile())
    return start_server(Flags(**{"tp_size": 8, **flags}), platform)
