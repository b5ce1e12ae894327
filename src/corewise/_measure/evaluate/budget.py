"""Quantizes to a budget of KL divergence or bytes, and checks the file on text that did not calibrate it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from corewise._checkpoints.container import check_room
from corewise._engine.api.loading import ModelSource
from corewise._engine.api.model import LoadedModel, ScoringPass
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError, format_bytes
from corewise._files import unwritable
from corewise._measure.evaluate.logits import LogitsFile, open_logits_file, run_passes
from corewise._measure.evaluate.metrics import Estimate, kl_divergence
from corewise._models.convert.calibration import CalibrationState, token_count
from corewise._models.convert.calibration_data import MIN_TOKENS, Sequences, built_in_sequences, check_ids
from corewise._models.convert.conversion import checked_tensors
from corewise._models.convert.mixed_precision import BitAllocation, BitAllocator, exact_logits, sensitivities
from corewise._models.convert.saving import check_destination, save_model, saved_size
from corewise._progress import progress
from corewise._runtime.atomic import partial_folder, publish
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology

RECIPE = "mixed"

_MAX_TOKENS = 4096
"""About this many tokens are held out, and as many are backpropagated for sensitivities."""
_MAX_ATTEMPTS = 4
"""The last attempt is always the largest allocation that the size allows."""
_MARGIN = 0.95
"""Allocations aim at this share of the KL budget, which usually saves an attempt."""
_SLACK = 0.8
"""If the first file's KL is below this share of the budget, a smaller file is tried too."""
_TRIAL, _BEST = "trial", "best"


class QuantBudget(NamedTuple):
    max_kl: float = math.inf
    max_size: float = math.inf


class BudgetTexts(NamedTuple):
    calibration: Sequences
    held_out: Sequences

    @classmethod
    def built_in(cls, model: ModelSource) -> Self:
        given = model.checkpoint, model.tokenizer
        return cls._checked(built_in_sequences(*given), built_in_sequences(*given, "held_out"), model)

    @classmethod
    def split(cls, sequences: Sequences, model: ModelSource) -> Self:
        """Holds out every fourth sequence, or sequences further apart in a long text."""
        step = max(4, math.ceil(token_count(sequences) / _MAX_TOKENS))
        kept = [sequence for place, sequence in enumerate(sequences, 1) if place % step]
        return cls._checked(kept, sequences[step - 1 :: step], model)

    @classmethod
    def _checked(cls, calibration: Sequences, held_out: Sequences, model: ModelSource) -> Self:
        seen = set(map(tuple, calibration))
        held_out = [sequence for sequence in held_out if len(sequence) > 1 and tuple(sequence) not in seen]
        if (tokens := token_count(held_out)) < MIN_TOKENS:
            raise CorewiseError(
                f"A budget is checked on text that did not calibrate it, which takes {MIN_TOKENS} tokens, "
                f"and has {tokens:,}. Give --calibration about 2,500 tokens that do not repeat."
            )
        check_ids(model.checkpoint, [*calibration, *held_out])
        return cls(calibration, held_out)

    @property
    def probe(self) -> Sequences:
        """The part of the calibration text on which sensitivities are measured."""
        return self.calibration[:: math.ceil(token_count(self.calibration) / _MAX_TOKENS)]


class BudgetResult(NamedTuple):
    allocation: BitAllocation
    kl: Estimate
    size: int

    def meets(self, budget: QuantBudget) -> bool:
        return self.kl.value <= budget.max_kl

    def summary(self, texts: BudgetTexts) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        for weight, format in self.allocation.formats.items():
            counts[format.name] += math.prod(weight.shape)
        return {
            "formats": {name: counts[name] / counts.total() for name in sorted(counts)},
            "kl": self.kl.value,
            "kl_error": self.kl.error,
            "held_out_tokens": token_count(texts.held_out),
        }


class BudgetedQuantizer:
    def __init__(
        self,
        model: ModelSource,
        texts: BudgetTexts,
        team: Team,
        origin: Mapping[str, Any],
        note: Callable[[str], None],
    ) -> None:
        self._model, self._texts, self._team, self._origin = model, texts, team, origin
        self._note, self._calibration = note, CalibrationState(texts.calibration)

    def write(self, path: Path, budget: QuantBudget, *, replace: bool) -> BudgetResult:
        """Leaves `path` as it was unless the budget is met."""
        model, blind = self._model, BitAllocator(self._model.graph, {})
        smallest = self._size(blind.allocate(extra_bytes=0))
        if smallest > budget.max_size:
            raise CorewiseError(
                f"The smallest file of {model.checkpoint.name} has {smallest:,} bytes, and --max-size allows "
                f"{budget.max_size:,}. Raise it, or choose a smaller model."
            )
        rows = token_count(self._texts.held_out)
        with _beside(path) as folder, open_logits_file(1, rows, model.graph.vocab_size) as exact:
            surely_spent = budget.max_size - smallest if budget.max_kl == math.inf else 0
            self._check_machine(blind.allocate(surely_spent), folder)  # what follows may take hours
            allocator = self._measure(exact, folder)
            outcome = self._search(allocator, self._room(allocator, smallest, budget), budget, exact, folder)
            check_destination(path, model.checkpoint, replace=replace)
            publish(folder / _BEST, path)
        return outcome

    def _check_machine(self, allocation: BitAllocation, folder: Path) -> None:
        size = self._size(allocation)
        check_room(folder, size)
        if size > (available := detect_topology().memory_bytes):
            raise CorewiseError(
                f"A budget is checked by running the file, which has {format_bytes(size)}, but "
                f"{format_bytes(available)} of memory is available. Choose --weights in place of a budget."
            )

    def _measure(self, exact: LogitsFile, scratch: Path) -> BitAllocator:
        """All that is needed of the unquantized model: its sensitivities, and its held-out logits."""
        graph, probe, held_out = self._model.graph, self._texts.probe, self._texts.held_out
        read = checked_tensors(self._model.checkpoint, graph).read
        self._model.checkpoint.download()  # here, as a progress bar would hide the download's own
        with threadpool_limits(self._team.size, "blas"):
            with progress("Measuring each tensor's sensitivity", token_count(probe)) as advance:
                measured = sensitivities(graph, read, probe, scratch, advance)
            with progress("Running the held-out text", token_count(held_out)) as advance:
                for row, logits in enumerate(exact_logits(graph, read, held_out)):
                    exact[row] = logits
                    advance(1)
        return BitAllocator(graph, measured)

    def _room(self, allocator: BitAllocator, smallest: int, budget: QuantBudget) -> float:
        """The bytes to spend above the smallest file, less what the header grows by."""
        room = budget.max_size - smallest
        while (excess := self._size(allocator.allocate(extra_bytes=room)) - budget.max_size) > 0:
            room -= excess
        return room

    def _search(
        self, allocator: BitAllocator, room: float, budget: QuantBudget, exact: LogitsFile, folder: Path
    ) -> BudgetResult:
        """Tries allocations until one meets the budget. Each measured KL corrects the next prediction."""
        largest, target, trial = allocator.allocate(room), budget.max_kl * _MARGIN, folder / _TRIAL
        allocation = largest if budget.max_kl == math.inf else allocator.allocate(room, target)
        tried = [self._attempt(allocation, exact, trial)]
        while not tried[-1].meets(budget):
            trial.unlink()
            if allocation == largest:
                raise _unreachable(tried, budget, is_cramped=largest != allocator.allocate())
            corrected = allocator.allocate(room, _aim(tried, target))
            is_last = len(tried) + 1 == _MAX_ATTEMPTS or corrected == allocation
            allocation = largest if is_last else corrected
            tried.append(self._attempt(allocation, exact, trial))
        trial.replace(folder / _BEST)
        is_lavish = len(tried) == 1 and tried[0].kl.value < _SLACK * budget.max_kl < math.inf
        if is_lavish and (leaner := allocator.allocate(room, _aim(tried, target))) != allocation:
            return self._try_leaner(leaner, budget, exact, folder) or tried[0]
        return tried[-1]

    def _try_leaner(
        self, allocation: BitAllocation, budget: QuantBudget, exact: LogitsFile, folder: Path
    ) -> BudgetResult | None:
        """A file that meets the budget exists already, so a failure here is only a note."""
        try:
            outcome = self._attempt(allocation, exact, folder / _TRIAL)
        except (CorewiseError, OSError) as error:
            reason = getattr(error, "strerror", None) or error
            self._note(f"Keeping that file, as a smaller one could not be tried: {reason}")
            return None
        if not outcome.meets(budget):
            return None
        (folder / _TRIAL).replace(folder / _BEST)
        return outcome

    def _attempt(self, allocation: BitAllocation, exact: LogitsFile, path: Path) -> BudgetResult:
        model = self._model
        self._check_machine(allocation, path.parent)
        save_model(
            path, model.checkpoint, model.graph, model.tokenizer, self._team, recipe=RECIPE,
            quant_specs=allocation.quant_specs, calibration=self._calibration, origin=self._origin,
            replace=True,
        )  # fmt: skip
        outcome = BudgetResult(allocation, self._divergence(path, exact), path.stat().st_size)
        self._note(f"KL divergence {outcome.kl.value:.3g} in {format_bytes(outcome.size)}.")
        return outcome

    def _divergence(self, path: Path, exact: LogitsFile) -> Estimate:
        """KL with the default KV cache, as the file will run. The standard error is over sequences."""
        sequences = self._texts.held_out
        lengths = [len(sequence) for sequence in sequences]
        starts, kl = [0, *accumulate(lengths)], np.empty(sum(lengths))

        def compare(start: int, position: int, logits: NDArray[np.float32]) -> None:
            kl[start + position] = kl_divergence(exact[start + position], logits)

        passes = [ScoringPass(list(each), 1, partial(compare, starts[i])) for i, each in enumerate(sequences)]
        config = EngineConfig(path, threads=self._team.size, max_context=max(2, *lengths), speculate="off")
        with LoadedModel(config) as model:
            run_passes(model, passes, lengths, "Checking on the held-out text")
        scored = [part[1:] for part in np.split(kl, starts[1:-1])]
        by_sequence = Estimate.mean([part.mean() for part in scored])
        return by_sequence._replace(value=float(np.concatenate(scored).mean()))

    def _size(self, allocation: BitAllocation) -> int:
        model = self._model
        return saved_size(model.checkpoint, model.graph, RECIPE, allocation.quant_specs, self._origin)


def _aim(tried: Sequence[BudgetResult], target: float) -> float:
    """The prediction that should measure `target`, on the line through the last two attempts or the origin.

    Rounded inputs and the KV cache add a divergence of their own, which only two attempts can tell apart.
    """
    predicted, measured = tried[-1].allocation.kl, tried[-1].kl.value
    if len(tried) > 1 and (gained := tried[-2].kl.value - measured) > 0:
        return predicted - (measured - target) * (tried[-2].allocation.kl - predicted) / gained
    return target * predicted / max(measured, 1e-12)


def _unreachable(tried: Sequence[BudgetResult], budget: QuantBudget, *, is_cramped: bool) -> CorewiseError:
    best = min(tried, key=lambda outcome: outcome.kl.value)
    advice = "Raise --max-kl or --max-size" if is_cramped else "Raise --max-kl, or use --weights bf16"
    return CorewiseError(
        f"A KL divergence of {budget.max_kl:g} is out of reach. The best is {best.kl.value:.3g}, "
        f"in {format_bytes(best.size)}. {advice}."
    )


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    """A folder for the attempts, on the disk of the result so that one can be renamed to it.

    Errors speak of `path`, since the user knows of no other file.
    """
    try:
        with partial_folder(path) as folder:
            try:
                yield folder
            except CorewiseError as error:
                error.args = (str(error).replace(str(folder / _TRIAL), str(path)),)
                raise
    except OSError as error:
        raise unwritable(path, error) from None
