"""What every implementation of attention receives, once the public wrappers have checked it."""

import dataclasses

import jax
from jaxtyping import Array, Float, Int

TREE_SPAN = 32  # the keys, counted back from a token's own, that its `tree_mask` has a bit for


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """One ragged batch. An option that is off is None, so it costs nothing."""

    q: Float[Array, "tokens heads dim"]
    k_cache: Float[Array, "pages page_size kv_heads dim"]
    v_cache: Float[Array, "pages page_size kv_heads dim"]
    page_table: Int[Array, "seqs width"]
    kv_lengths: Int[Array, " seqs"]
    query_starts: Int[Array, " seqs+1"] | None  # None: token i is the only query of sequence i
    window: Int[Array, ""] | None  # 0 is off
    alibi_slopes: Float[Array, " heads"] | None
    k_scale: Float[Array, ""] | None
    v_scale: Float[Array, ""] | None
    shared_prefix: Int[Array, " seqs"] | None
    hidden: Int[Array, " tokens"] | None  # the complement of `tree_mask`, so that 0 is off
    scale: float = dataclasses.field(metadata={"static": True})
    bias: Float[Array, "heads distances"] | None = None  # the middle entry is for a key at the query's position
    causal: bool = dataclasses.field(default=True, metadata={"static": True})
    sinks: int = dataclasses.field(default=0, metadata={"static": True})
    deterministic: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.q.shape[1] // self.k_cache.shape[2]
