"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.validation import require_same_type, validate_choice
from qrun.kernels.nn.recurrent_activations import Activation, resolve_activations
from qrun.kernels.registry import kernel
from qrun.numerics.dispatch import clamp, to_compute_dtype
from qrun.numerics.matmul_conv import matmul
from qrun.numerics.scan import ScanBody, scan
from qrun.numerics.shape_ops import broadcast_to
from qrun.numerics.tensor_like import TensorLike

type Projection = Callable[[TensorLike, int], TensorLike]
"""Multiplies a matrix by the weights of the direction with the index in the second argument."""

_REVERSE_FLAGS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class RecurrentAttributes(TypedDict, total=False):
    """The ONNX attributes that RNN, GRU and LSTM share."""

    hidden_size: int
    direction: str
    layout: int
    clip: float
    activations: Sequence[str]
    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]


@dataclass(frozen=True)
class RecurrentLayer:
    """The `RecurrentAttributes` of one node, and the time loop that RNN, GRU and LSTM share."""

    hidden_size: int
    direction: str = "forward"
    layout: int = 0
    clip: float | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()

    @property
    def reverse_flags(self) -> tuple[bool, ...]:
        """Return, for each direction, whether it iterates from the last time step to the first."""
        return _REVERSE_FLAGS[validate_choice(self.direction, "direction", _REVERSE_FLAGS)]

    def get_activations(self, index: int, *defaults: str) -> list[Activation]:
        """Return the activations of direction `index`. `defaults` names them if the attribute is unset."""
        count = len(defaults)
        names = self.activations or defaults * len(self.reverse_flags)
        if len(names) < count * len(self.reverse_flags):
            raise KernelError(
                f"activations is {list(names)}.", f"List {count} activations for each direction."
            )
        return resolve_activations(names, self.activation_alpha, self.activation_beta)[index * count :][
            :count
        ]

    def apply_clip(self, x: TensorLike) -> TensorLike:
        return x if self.clip is None else clamp(x, -self.clip, self.clip)

    def require_shape(self, name: str, tensor: TensorLike | None, *shape: int) -> None:
        """Raise KernelError if the optional input `name` is present and its shape is not `shape`."""
        if tensor is not None and tensor.shape != shape:
            raise KernelError(
                f"{name} has shape {list(tensor.shape)}, but needs {list(shape)} with hidden_size "
                f"{self.hidden_size} and direction {self.direction}.",
                f"Correct {name}, hidden_size, direction or layout.",
            )

    def split_biases(self, bias: TensorLike | None, gate_count: int) -> TensorLike | None:
        """Return input B as [direction, 2, gate * hidden]: the input bias, then the recurrence bias."""
        self.require_shape("B", bias, len(self.reverse_flags), 2 * gate_count * self.hidden_size)
        return None if bias is None else to_compute_dtype(bias).reshape(-1, 2, gate_count * self.hidden_size)

    def split_gates(self, x: TensorLike, gate_count: int) -> list[TensorLike]:
        return [x[..., gate * self.hidden_size : (gate + 1) * self.hidden_size] for gate in range(gate_count)]

    def run_sequence(
        self,
        x: TensorLike,
        sequence_lens: TensorLike | None,
        initial_states: dict[str, TensorLike | None],
        build_cell: Callable[[TensorLike, int], tuple[TensorLike, ScanBody]],
    ) -> tuple[TensorLike, ...]:
        """Run the layer over the time steps of `x`, and return Y followed by the final states.

        `initial_states` maps input names to values. `build_cell(rows, direction_index)` takes `x` as [time *
        batch, feature], and returns its contribution to the gates and the function of one time step.
        """
        if x.ndim != 3:
            raise KernelError(f"X has shape {list(x.shape)}.", "Give it time, batch and feature axes.")
        sequence = to_compute_dtype(x.swapaxes(0, 1) if self.layout else x)
        length, batch_size, feature_count = sequence.shape
        start_states = [
            self._get_initial_state(name, state, batch_size, sequence.dtype)
            for name, state in initial_states.items()
        ]
        self.require_shape("sequence_lens", sequence_lens, batch_size)
        active = _compute_active_mask(sequence_lens, length)
        outputs, final_states = [], []
        for index, is_reverse in enumerate(self.reverse_flags):
            step_inputs, step = build_cell(sequence.reshape(length * batch_size, feature_count), index)
            step_inputs = step_inputs.reshape(length, batch_size, step_inputs.shape[1])
            if active is not None:
                step_inputs = np.concatenate([step_inputs, active], 2)
                step = functools.partial(_step_if_active, step)
            scan_outputs = scan(
                step_inputs[::-1] if is_reverse else step_inputs,
                *(state[index] for state in start_states),
                step=step,
            )
            outputs.append(scan_outputs[0][1:][::-1] if is_reverse else scan_outputs[0][1:])
            final_states.append([scan_output[-1] for scan_output in scan_outputs])
        y = np.stack(outputs, 1)
        states = [np.stack(values) for values in zip(*final_states, strict=True)]
        if active is not None:
            y = np.where(active[:, None], y, 0)
            states = [np.where(active[:1], state, 0) for state in states]
        if self.layout:
            y = y.transpose(2, 0, 1, 3)
            states = [state.swapaxes(0, 1) for state in states]
        return tuple(result.astype(x.dtype) for result in (y, *states))

    def _get_initial_state(
        self, name: str, state: TensorLike | None, batch_size: int, dtype: np.dtype
    ) -> TensorLike:
        """Return the initial state as [direction, batch, hidden], or zeros if `state` is None."""
        sizes = (len(self.reverse_flags), batch_size)
        if state is None:
            return broadcast_to(np.zeros((), dtype), (*sizes, self.hidden_size))
        self.require_shape(name, state, *(sizes[::-1] if self.layout else sizes), self.hidden_size)
        return to_compute_dtype(state.swapaxes(0, 1) if self.layout else state)


def _compute_active_mask(sequence_lens: TensorLike | None, length: int) -> TensorLike | None:
    """Return a [time, batch, 1] mask of the valid time steps, or None if all sequences have `length`."""
    if sequence_lens is None or all(count == length for count in sequence_lens.tolist()):
        return None
    if not all(0 <= count <= length for count in sequence_lens.tolist()):
        raise KernelError(
            f"sequence_lens is {sequence_lens.tolist()}.", f"Keep each length between 0 and {length}."
        )
    return (np.arange(length)[:, None] < np.asarray(sequence_lens))[..., None]


def _step_if_active(step: ScanBody, states: Sequence[TensorLike], step_input: TensorLike) -> list[TensorLike]:
    """Apply `step` to the sequences whose last column of `step_input` is nonzero, and keep the others."""
    return [
        np.where(step_input[:, -1:] != 0, new, old)
        for new, old in zip(step(states, step_input[:, :-1]), states, strict=True)
    ]


def _create_layer(
    x: TensorLike, w: TensorLike, r: TensorLike, gate_count: int, attributes: RecurrentAttributes
) -> RecurrentLayer:
    """Return the layer for `attributes`, after validating the shapes of `w` and `r`."""
    require_same_type(X=x, W=w, R=r)
    attributes.setdefault("hidden_size", r.shape[-1])
    layer = RecurrentLayer(**attributes)
    leading_shape = (len(layer.reverse_flags), gate_count * layer.hidden_size)
    layer.require_shape("W", w, *leading_shape, x.shape[-1])
    layer.require_shape("R", r, *leading_shape, layer.hidden_size)
    return layer


def _make_projection(weights: TensorLike) -> Projection:
    weights = to_compute_dtype(weights)
    return lambda rows, index: matmul(rows, weights[index].T)


def _add_biases(step_inputs: TensorLike, biases: TensorLike | None, index: int) -> TensorLike:
    return step_inputs if biases is None else step_inputs + (biases[index, 0] + biases[index, 1])


@kernel("RNN", opsets=(7, None), traceable=True)
def rnn(
    x: TensorLike,
    w: TensorLike,
    r: TensorLike,
    bias: TensorLike | None = None,
    sequence_lens: TensorLike | None = None,
    initial_h: TensorLike | None = None,
    /,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[TensorLike, ...]:
    layer = _create_layer(x, w, r, 1, attributes)
    biases = layer.split_biases(bias, 1)
    project_input = _make_projection(w)
    project_state = _make_projection(r)

    def build_cell(rows: TensorLike, index: int) -> tuple[TensorLike, ScanBody]:
        (activation,) = layer.get_activations(index, "Tanh")
        step_inputs = _add_biases(project_input(rows, index), biases, index)
        return step_inputs, lambda states, step_input: [
            activation(layer.apply_clip(step_input + project_state(states[0], index)))
        ]

    return layer.run_sequence(x, sequence_lens, {"initial_h": initial_h}, build_cell)


@kernel("GRU", opsets=(7, None), traceable=True)
def gru(
    x: TensorLike,
    w: TensorLike,
    r: TensorLike,
    bias: TensorLike | None = None,
    sequence_lens: TensorLike | None = None,
    initial_h: TensorLike | None = None,
    /,
    *,
    linear_before_reset: int = 0,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[TensorLike, ...]:
    layer = _create_layer(x, w, r, 3, attributes)
    biases = layer.split_biases(bias, 3)
    candidate_offset = 2 * layer.hidden_size  # The update and reset gates precede the candidate state.
    project_input = _make_projection(w)
    project_gates = _make_projection(r[:, :candidate_offset])
    project_candidate = _make_projection(r[:, candidate_offset:])

    def build_cell(rows: TensorLike, index: int) -> tuple[TensorLike, ScanBody]:
        gate_activation, candidate_activation = layer.get_activations(index, "Sigmoid", "Tanh")

        def update_state(states: Sequence[TensorLike], step_input: TensorLike) -> list[TensorLike]:
            (h,) = states
            gates = step_input[:, :candidate_offset] + project_gates(h, index)
            if biases is not None:
                gates = gates + biases[index, 1, :candidate_offset]
            update, reset = layer.split_gates(gate_activation(layer.apply_clip(gates)), 2)
            recurrent_term = project_candidate(h if linear_before_reset else reset * h, index)
            if biases is not None:
                recurrent_term = recurrent_term + biases[index, 1, candidate_offset:]
            candidate = step_input[:, candidate_offset:] + (
                reset * recurrent_term if linear_before_reset else recurrent_term
            )
            return [(1.0 - update) * candidate_activation(layer.apply_clip(candidate)) + update * h]

        step_inputs = project_input(rows, index)
        return step_inputs if biases is None else step_inputs + biases[index, 0], update_state

    return layer.run_sequence(x, sequence_lens, {"initial_h": initial_h}, build_cell)


@kernel("LSTM", opsets=(7, None), traceable=True)
def lstm(
    x: TensorLike,
    w: TensorLike,
    r: TensorLike,
    /,
    *optional: TensorLike | None,
    input_forget: int = 0,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[TensorLike, ...]:
    layer = _create_layer(x, w, r, 4, attributes)
    return run_lstm(layer, input_forget, _make_projection(w), _make_projection(r), x, *optional)


def run_lstm(
    layer: RecurrentLayer,
    input_forget: int,
    project_input: Projection,
    project_state: Projection,
    x: TensorLike,
    bias: TensorLike | None = None,
    sequence_lens: TensorLike | None = None,
    initial_h: TensorLike | None = None,
    initial_c: TensorLike | None = None,
    peepholes: TensorLike | None = None,
) -> tuple[TensorLike, ...]:
    """Run an LSTM, and return Y, Y_h and Y_c.

    Both projections return [rows, 4 * hidden]. `project_input` receives all time steps at once.
    """
    biases = layer.split_biases(bias, 4)
    layer.require_shape("P", peepholes, len(layer.reverse_flags), 3 * layer.hidden_size)

    def build_cell(rows: TensorLike, index: int) -> tuple[TensorLike, ScanBody]:
        gate_activation, cell_activation, output_activation = layer.get_activations(
            index, "Sigmoid", "Tanh", "Tanh"
        )
        peephole_weights = (
            [] if peepholes is None else layer.split_gates(to_compute_dtype(peepholes)[index], 3)
        )

        def update_states(states: Sequence[TensorLike], step_input: TensorLike) -> list[TensorLike]:
            h, c = states
            gates = layer.split_gates(step_input + project_state(h, index), 4)  # Input, output, forget, cell.

            def compute_gate(gate_index: int, cell_state: TensorLike) -> TensorLike:
                return gate_activation(
                    layer.apply_clip(
                        gates[gate_index] + peephole_weights[gate_index] * cell_state
                        if peephole_weights
                        else gates[gate_index]
                    )
                )

            input_gate = compute_gate(0, c)
            c = (1.0 - input_gate if input_forget else compute_gate(2, c)) * c + input_gate * cell_activation(
                layer.apply_clip(gates[3])
            )
            return [compute_gate(1, c) * output_activation(c), c]

        return _add_biases(project_input(rows, index), biases, index), update_states

    return layer.run_sequence(x, sequence_lens, {"initial_h": initial_h, "initial_c": initial_c}, build_cell)
