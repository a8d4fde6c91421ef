"""Finds what can be fused in one module's forward, and the edits that make it call the fused steps."""

import ast
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from bimetal.formats import GROUP
from bimetal.nn.fusion import probes
from bimetal.nn.fusion.flow import Value
from bimetal.nn.fusion.joint import can_join, join, takes_same_input
from bimetal.nn.fusion.reading import Place, Reading, halves_of, takes_one_argument
from bimetal.nn.fusion.steps import Gate, Projections, QuantizingNorm
from bimetal.nn.fusion.watch import Watch
from bimetal.nn.linear import Linear


def _can_gate(layers: Sequence[Linear]) -> bool:
    scheme, rows = layers[0].scheme, sum(layer.out_features for layer in layers)
    has_equal_halves = layers[0].out_features == layers[-1].out_features and rows % 2 == 0
    return has_equal_halves and not scheme.asymmetric and (scheme.weights != "block" or rows // 2 % GROUP == 0)


def _takes_what_a_gate_makes(layer: Linear, gate: Linear) -> bool:
    made, scheme = gate.scheme.weight_format.for_inputs(), layer.scheme
    return (scheme.dtype, scheme.inputs) == (made.dtype, made.granularity) and not scheme.asymmetric


def _is_product(value: Value) -> bool:
    return isinstance(value.node, ast.BinOp) and isinstance(value.node.op, ast.Mult)


class Finder:
    def __init__(self, reading: Reading, shared: Collection[str]) -> None:
        """`shared` names the children whose weights others hold too, and so must stay where they are."""
        self.watch, self.steps, self.notes = Watch(), list[Callable[..., Any]](), list[str]()
        self.edits: list[tuple[ast.expr, str]] = []
        self._reading, self._taken = reading, set(shared)
        siblings: dict[object, list[Value]] = {}
        for call in filter(reading.layer, reading.flow.calls):
            self._try_gate(call)
            siblings.setdefault((call.operands[0], call.block), []).append(call)
        for group in sorted(siblings.values(), key=len, reverse=True):
            self._try_projections(group)
        for call in reading.flow.calls:
            self._try_norm(call)

    def _try_gate(self, call: Value) -> None:
        """`call` would give the gates, or both halves."""
        reading, halves = self._reading, halves_of(call)
        gate = halves.first if halves else call
        if not ((activated := gate.only_user()) and (product := activated.only_user()) and _is_product(product)):
            return
        up = next(operand for operand in product.operands.values() if operand is not activated)
        is_up = (up is halves.second if halves else reading.layer(up)) and up.only_user() is product
        calls = [call] if halves else [call, up]
        if not (is_up and activated.operands.get(0) is gate and self._can_be_one_call(calls)):
            return
        if not _can_gate(layers := self._layers(calls)) or not (activation := reading.activation(activated)):
            return

        note, down = f"{self._names(calls)} and {activation} are one gated GEMM", product.only_user()
        if reading.flow.child_called(activated):
            self._watch([reading.place(activated)])
        quantizes = False
        if down and (next_layer := reading.layer(down)) and _takes_what_a_gate_makes(next_layer, layers[0]):
            self._watch([reading.place(down)])
            note, quantizes = f"{note}, which quantizes for {self._names([down])}", True
        step = self._add_step(Gate(self._join(calls), layers, activation, quantizes), note)

        # The call that comes first gives the whole product, and the expressions after it hand that on.
        first = min(calls, key=lambda each: each.time)
        for each in calls:
            self._edit(each, step if each is first else "None")
        if halves:
            self._edit(halves.split, "(_owner, None)")
        self._edit(activated, "_0")
        self._edit(product, f"(_0, _1)[{int(product.operands[1] is (activated if first is call else up))}]")

    def _try_projections(self, group: list[Value]) -> None:
        """Joins the longest run that can be joined, and then tries what is left."""
        calls = [call for call in group if self._reading.place(call).name not in self._taken]
        runs = (calls[start:end] for start, end in itertools.combinations(range(len(calls) + 1), 2) if end - start > 1)
        if run := max(filter(self._can_be_one_call, runs), key=len, default=None):
            step = self._add_step(Projections(self._join(run), self._layers(run)), f"{self._names(run)} are one GEMM")
            results = f"_results{len(self.steps)}"
            for call in run:
                self._edit(call, f"({results} := {step}).pop(0)" if call is run[0] else f"{results}.pop(0)")
            self._try_projections(calls)

    def _try_norm(self, call: Value) -> None:
        norm = self._reading.child(call)
        if norm is None or not takes_one_argument(call) or not (places := self._reading.consumers(call)):
            return
        ends = [place for place in places if isinstance(place.member, Linear)]
        layers = [place.member for place in ends]
        if layers[0].scheme.asymmetric or layers[0].scheme.inputs == "tensor" or not takes_same_input(layers):
            return
        if found := probes.rms_norm_of(norm):
            self._watch([self._reading.place(call), Place(norm, found[0]), *places])
            note = f"{self._names([call])} quantizes for {', '.join(dict.fromkeys(place.name for place in ends))}"
            self._edit(call, self._add_step(QuantizingNorm(norm, *found, layers[0]), note))

    def _can_be_one_call(self, calls: Sequence[Value]) -> bool:
        """Whether the first could do the work of all: they take one value, and nothing can change it between them."""
        reading, x, times = self._reading, calls[0].operands[0], sorted(call.time for call in calls)
        other_uses = [use.time for use in x.all_uses() if not reading.layer(use.by)]
        return (
            len({reading.place(call).name for call in calls} - self._taken) == len(calls)
            and all((call.operands[0], call.block) == (x, calls[0].block) for call in calls)
            and not any(times[0] < time < times[-1] for time in (*other_uses, *reading.flow.write_times))
            and can_join(self._layers(calls))
        )

    def _join(self, calls: Sequence[Value]) -> Linear:
        places, layers = list(map(self._reading.place, calls)), self._layers(calls)
        self._taken.update(place.name for place in places)
        self._watch(places)
        return layers[0] if len(layers) == 1 else join(layers, self.watch)

    def _watch(self, places: Iterable[Place]) -> None:
        for place in places:
            self.watch.member(*place)
            if isinstance(place.member, Linear):
                self._watch_input_format(place.member)

    def _watch_input_format(self, layer: Linear) -> None:
        if layer.recoded():
            self.watch.condition(layer.recoded)
        for part in ("input_scale", "input_zero_point"):
            if (fixed := getattr(layer, part)) is not None:
                self.watch.member(layer, part)
                self.watch.value(fixed)

    def _add_step(self, step: Callable[..., Any], note: str) -> str:
        """Returns the text of a call of it."""
        self.steps.append(step)
        self.notes.append(note)
        return f"{self._reading.flow.self_name}._fusion.steps[{len(self.steps) - 1}](_0)"

    def _edit(self, value: Value, text: str) -> None:
        assert isinstance(value.node, ast.expr)
        self.edits.append((value.node, text))

    def _layers(self, calls: Sequence[Value]) -> list[Linear]:
        return [self._reading.place(call).member for call in calls]

    def _names(self, calls: Sequence[Value]) -> str:
        return ", ".join(self._reading.place(call).name for call in calls)
