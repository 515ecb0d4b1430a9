"""Loads models into a simulation, asks for advice, and follows it."""

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.tools.explain.text import print_report
from despina.tools.terminal import console
from tests.support import timed


def load_sleeper(sim, name, seconds=0, config=""):
    timed.sleeper(sim.repository, name, seconds, config)
    sim.load(name)


def load_caller(sim, name, callees, execute=timed.ONE_BY_ONE, config=""):
    timed.caller(sim.repository, name, callees, execute, config)
    sim.load(name)


def explain(sim, name):
    report = sim.explain(name)
    return report["models"][0], report["advice"]


def printed(sim):
    with (out := console()).capture() as capture:
        print_report(out, sim.explain(), is_of_one=False)
    return capture.get()


def follow(sim, advice):
    """Puts the advice's lines into the configs, and reloads those models."""
    for change in advice["config"]:
        file = sim.repository / change["model"] / "config.pbtxt"
        config, lines = (text_format.Parse(text, ModelConfig()) for text in (file.read_text(), change["lines"]))
        for port in lines.input:
            next(each for each in config.input if each.name == port.name).MergeFrom(port)
        lines.ClearField("input")
        for field, _ in lines.ListFields():
            if field.name != "parameters":
                config.ClearField(field.name)
        config.MergeFrom(lines)
        file.write_text(text_format.MessageToString(config))
    sim.load(*(change["model"] for change in advice["config"]))


def kinds(advice):
    return [each["kind"] for each in advice]
