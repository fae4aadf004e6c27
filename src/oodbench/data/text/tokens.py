"""Tokenised text: stored without padding, and batched so that almost none is computed."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.data.cache import code_stamp, read_cached
from oodbench.data.inputs import Inputs
from oodbench.data.pinned import host_tensor
from oodbench.data.progress import progress
from oodbench.data.text.texts import Text, Texts
from oodbench.util.hashing import digest

# What one more pass through a network costs, in tokens. A CPU pays for writing every gradient
# again. A GPU pays for launching every kernel again, which takes longer than a small batch.
_PASS_COST = {"cpu": 64, "cuda": 4096}


@dataclass(frozen=True)
class Padding:
    token: int
    left: bool = False


class TokenBatch:
    """A batch's texts, as a few passes of similar length.

    Run each of `passes`, join the results, and select `positions` to get the batch's own order.
    """

    def __init__(self, texts: Sequence[NDArray], padding: Padding, device: torch.device) -> None:
        self._texts, self._padding, self._device = texts, padding, device
        groups = plan_passes(np.array([len(text) for text in texts]), _PASS_COST[device.type])
        arrays = [part for rows in groups for part in self._pad([texts[row] for row in rows])]
        *padded, self.positions = _send([*arrays, np.argsort(np.concatenate(groups))], device)
        self.passes = list(zip(padded[::2], padded[1::2], strict=True))
        """The [rows, tokens] ids and attention mask of each pass."""

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, part: slice) -> "TokenBatch":
        return TokenBatch(self._texts[part], self._padding, self._device)

    def _pad(self, texts: list[NDArray]) -> tuple[NDArray, NDArray]:
        lengths = np.array([len(text) for text in texts])
        mask = np.arange(lengths.max()) < lengths[:, None]
        mask = mask[:, ::-1] if self._padding.left else mask
        ids = np.full(mask.shape, self._padding.token)
        ids[mask] = np.concatenate(texts)
        return ids, mask


def _send(arrays: list[NDArray], device: torch.device) -> list[Tensor]:
    """Return the arrays on the device, as integers, at the cost of one upload."""
    sizes = [array.size for array in arrays]
    joined = host_tensor((sum(sizes),), (1,), torch.int64)
    np.concatenate([array.ravel() for array in arrays], out=joined.numpy())
    parts = joined.to(device, non_blocking=True).split(sizes)
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def plan_passes(lengths: NDArray, pass_cost: int) -> list[NDArray]:
    """Return the rows of each pass, longest first, at the least total cost.

    A pass costs `pass_cost` plus its rows × its longest row.
    """
    widths, counts = np.unique(lengths, return_counts=True)
    below = np.concatenate([[0], np.cumsum(counts)])
    # cost[i] is the least for the rows of the i smallest widths, whose last pass has start[i].
    cost, start = np.zeros_like(below), np.zeros_like(below)
    for end, width in enumerate(widths, start=1):
        options = cost[:end] + (below[end] - below[:end]) * width + pass_cost
        start[end], cost[end] = options.argmin(), options.min()
    order, passes, end = np.argsort(lengths, kind="stable"), [], len(widths)
    while end:
        passes.append(order[below[start[end]] : below[end]])
        end = start[end]
    return passes


class Tokens(Inputs):
    """Texts that are tokenised once, into a memory-mapped cache that every worker shares.

    `key` must cover all that decides what `tokenise` returns. A text with no tokens gets one
    of padding, as a network needs something to attend to.
    """

    def __init__(
        self,
        texts: Texts,
        tokenise: Callable[[list[Text]], list[list[int]]],
        key: str,
        padding: Padding,
    ) -> None:
        self._texts, self._tokenise, self._padding = texts, tokenise, padding
        self._fingerprint = digest(texts.fingerprint, key, padding.token, padding.left)
        self._key = f"tokens-{digest(self._fingerprint, code_stamp(tokenise))}"
        self.lengths = read_cached(
            self._key, self._write, lambda folder: np.fromfile(folder / "lengths", np.int32)
        )
        self._ends = np.cumsum(self.lengths, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def row_keys(self, index: NDArray) -> NDArray[np.uint64]:
        return self._texts.row_keys(index)

    def load(self, index: NDArray, rng: np.random.Generator | None) -> list[NDArray]:
        spans = list(zip(self._ends[index].tolist(), self.lengths[index].tolist(), strict=True))

        def read(folder: Path) -> list[NDArray]:
            ids = np.memmap(folder / "ids", np.int32, "r").view(np.ndarray)
            return [ids[end - length : end].copy() for end, length in spans]

        return read_cached(self._key, self._write, read)

    def finish(self, loaded: list[NDArray], device: torch.device) -> TokenBatch:
        return TokenBatch(loaded, self._padding, device)

    def order(self, index: NDArray) -> NDArray:
        # Longest first, so that later passes reuse the first one's memory.
        return np.argsort(-self.lengths[index], kind="stable")

    def _write(self, folder: Path) -> None:
        bar = progress(None, "Tokenising", " texts", len(self._texts))
        with bar, (folder / "ids").open("wb") as ids, (folder / "lengths").open("wb") as lengths:
            for texts in self._texts.chunks():
                chunk = [tokens or [self._padding.token] for tokens in self._tokenise(texts)]
                ids.write(np.fromiter(itertools.chain.from_iterable(chunk), np.int32).data)
                lengths.write(np.fromiter(map(len, chunk), np.int32).data)
                bar.update(len(chunk))
