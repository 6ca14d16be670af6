"""Words what `/stats` shows."""

from collections import Counter

from rapidmoe.client.repl.answer import ShownAnswer
from rapidmoe.protocols.plan import worker_kind
from rapidmoe.protocols.printing import counted
from rapidmoe.protocols.replies import Usage
from rapidmoe.protocols.status import ServerStatus, StepTimes


def describe_answer(answer: ShownAnswer, usage: Usage, decode_times: StepTimes) -> str:
    """Describes an answer's speed, and where the time of its average decode step went."""
    if answer.first_token_s is None:
        prompt = f"{usage.prompt_tokens} prompt tokens, and " if usage.prompt_tokens else ""
        return f"Last answer: {prompt}stopped before its first token."
    rate = f" at {answer.tokens_per_s:.1f} tokens/s" if answer.tokens_per_s else ""
    hits = f", {usage.expert_hit_rate:.0%} of experts cached" if usage.expert_hit_rate < 1 else ""
    reused = f" ({usage.cached_tokens} reused)" if usage.cached_tokens else ""
    drafts = f", {usage.accepted_tokens} of {usage.draft_tokens} drafts accepted" if usage.draft_tokens else ""
    stopped = " until it was stopped" if answer.stopped else ""
    speed = (
        f"Last answer: {usage.prompt_tokens} prompt tokens{reused} in {answer.first_token_s:.2f} s, "
        f"then {usage.completion_tokens} tokens{rate}{stopped}; mean refined {usage.mean_refined:.2f}{hits}{drafts}."
    )
    steps = decode_times.steps
    if not steps:
        return speed
    parts = ", ".join(f"{part} {1000 * seconds / steps:.2f}" for part, seconds in decode_times.parts_s.items())
    return f"{speed}\nEach step took {1000 * decode_times.total_s / steps:.2f} ms: {parts}."


def describe_server(server: ServerStatus) -> str:
    kinds = Counter(worker_kind(worker.device) for worker in server.workers)
    workers = " and ".join(counted(count, kind.replace("Model", "model")) for kind, count in kinds.items())
    devices = ", ".join(dict.fromkeys(worker.device for worker in server.workers if worker.device))
    return f"Server: {workers}, on {devices}; {counted(server.running, 'request')} running."
