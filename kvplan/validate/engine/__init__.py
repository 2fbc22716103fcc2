"""The simulator held against the real SGLang scheduler, which runs on a CPU in an interpreter of its own."""

from kvplan.validate.engine.check import check_engine
from kvplan.validate.engine.convert import scenario_of
from kvplan.validate.engine.environment import build_engine_env, engine_release
from kvplan.validate.engine.recording import record, try_to_record

__all__ = ["build_engine_env", "check_engine", "engine_release", "record", "scenario_of", "try_to_record"]
