"""llama-server's `timings`, from which its clients show a reply's speed."""

from moorage.sdk import Usage


def timings(usage: Usage) -> dict[str, float]:
    """`prompt_n` counts only the tokens that were not cached."""
    drafts = {"draft_n": usage.draft_tokens, "draft_n_accepted": usage.accepted_draft_tokens}
    return (
        {"cache_n": usage.cached_tokens}
        | (drafts if usage.draft_tokens else {})
        | stage_timings("prompt", usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds)
        | stage_timings("predicted", usage.completion_tokens, usage.completion_seconds)
    )


def stage_timings(stage: str, tokens: int, seconds: float) -> dict[str, float]:
    """The four figures of one stage: `prompt` or `predicted`."""
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": seconds * 1000,
        f"{stage}_per_token_ms": seconds * 1000 / tokens if tokens else 0.0,
        f"{stage}_per_second": tokens / seconds if seconds else 0.0,
    }
