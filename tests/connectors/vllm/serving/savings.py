"""What two vLLM servers on an unused cache must be said to have saved, here and in a cluster."""

from tests.support import wait_for


def check_savings(first, second, kvcairn):
    """`first` and `second` complete a prompt with 16 tokens, and return the id, those, and the cached tokens.

    `kvcairn` runs a command with --json.
    """
    asked = []

    def ask(server, prompt):
        asked.extend(prompt)
        return server(prompt)

    def savings():
        def once_all_are_counted():
            saved = kvcairn("status")["savings"]
            return saved["prompt_tokens"] >= len(asked) and saved

        saved = wait_for(once_all_are_counted, 120)
        assert saved["prompt_tokens"] == len(asked)
        return saved

    def is_stored(turn):
        return kvcairn("explain", "--tokens", str(turn))["lookups"][0]["hit_tokens"] == 316

    assert ask(second, list(range(450, 149, -1)))[2] == 0  # So that it has measured a prefill.
    for start in range(100, 105):  # A lookup may have only a second, which a busy machine can miss.
        prompt = list(range(start, start + 301))
        turn = [*prompt, *ask(first, prompt)[1], 7, 8, 9]
        wait_for(lambda turn=turn: is_stored(turn), 120)

        repeated, _, own = ask(first, prompt)
        saved = savings()
        assert own > 0 and (saved["loaded_tokens"], saved["gpu_seconds"]) == (0, 0)
        assert saved["first_token_hit"] is None and saved["first_token_miss"] > 0

        resumed, _, cached = ask(second, turn)
        if cached:
            break
    saved = savings()
    assert saved["loaded_tokens"] == cached == 316
    assert saved["gpu_seconds"] > 0 and saved["first_token_hit"] > 0
    for response, expected in [(repeated, (own, 0)), (resumed, (0, 316))]:
        lookup = kvcairn("explain", response)["lookups"][-1]
        assert (lookup["own_tokens"], lookup["loaded_tokens"]) == expected
