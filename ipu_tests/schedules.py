"""Reads the schedule of a `popart.InferenceSession`."""


def schedule_of(session):
    """Each op's type, inputs, outputs and overwritten inputs, in the order that PopART runs."""
    return [
        (
            op.opType(),
            [tensor.id for tensor in op.getInputTensors()],
            [tensor.id for tensor in op.getOutputTensors()],
            [tensor.id for slot, tensor in op.getInputIndexMap().items() if op.modifiesIndex(slot)],
        )
        for op in session.getIr().getMainGraph().getOpSchedule()
    ]


def kinds_run_by(graph):
    """The type of each op, with those that PopART has outlined into graphs of their own."""
    for op in graph.getOpSchedule():
        yield op.opType()
        for called in op.getCalledGraphs():
            yield from kinds_run_by(called)
