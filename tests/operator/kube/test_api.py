"""Our client, against what the API server answers when all is not well."""

import pytest

from kvcairn_operator.kube.api import ApiError

TOO_MANY = 429, b"Too many requests, please try again later.\n", [("Retry-After", "0")]


@pytest.mark.parametrize("expired", [None, "40", "80"])
def test_a_list_has_each_item_once_even_if_its_token_expires(api, client, expired):
    names = [f"cache-{n}" for n in range(100)]
    for name in names:
        api.add_cache(name)
    api.fault = lambda method, path, query: query.get("continue", "") == expired and (410, {})
    assert [each["metadata"]["name"] for each in client.each("CacheCluster", "team")] == names


def test_a_throttled_request_is_sent_again_but_not_for_ever(api, client):
    api.add_cache("demo")
    answers = [TOO_MANY] * 3
    api.fault = lambda *_: answers and answers.pop()
    assert client.get("CacheCluster", "team", "demo") and not answers
    api.fault = lambda *_: TOO_MANY
    with pytest.raises(ApiError, match="Too many requests") as raised:
        client.get("CacheCluster", "team", "demo")
    assert raised.value.code == 429


@pytest.mark.parametrize(
    ("code", "body", "is_refusal"),
    [
        (500, {"message": "failed to create typed patch object (a/b): .spec.x: field not declared"}, True),
        (500, {"message": 'failed calling webhook "policy": failed to call webhook: timeout'}, False),
        (413, {"message": "Request entity too large: limit is 3145728"}, True),
        (422, {"message": "data: Too long: may not be more than 1048576 bytes"}, True),
        (403, b"<html>Forbidden by a proxy</html>", True),
        (502, b"<html>Bad Gateway</html>", False),
    ],
)
def test_only_what_would_be_refused_again_is_blamed_on_the_spec(api, client, code, body, is_refusal):
    api.fault = lambda *_: (code, body)
    with pytest.raises(ApiError) as raised:
        client.get("Service", "team", "demo")
    assert (raised.value.code, raised.value.is_refusal) == (code, is_refusal)


def test_an_event_that_is_not_taken_does_not_end_the_work(api, client, caplog):
    api.add_cache("demo")
    api.fault = lambda *_: (500, {"message": "etcd is full"})
    with caplog.at_level("INFO"):
        client.event(api.objects["cacheclusters", "team", "demo"], "Scaling", "from 1 to 2 nodes")
    assert "etcd is full" in caplog.text


def test_any_text_survives_being_applied_as_yaml(client):
    notes = {"note": 'café \U0001f680 \x7f \x85 \u2028 "a": #b \\u0041\n'}
    metadata = {"namespace": "team", "name": "no", "annotations": notes}
    applied = client.apply({"apiVersion": "v1", "kind": "Service", "metadata": metadata}, None)
    assert (applied["metadata"]["name"], applied["metadata"]["annotations"]) == ("no", notes)


def test_being_refused_in_every_namespace_is_an_error(api, client):
    api.fault = lambda *_: (403, {"message": "forbidden"})
    for namespaces in ([], ["a", "b"]):
        with pytest.raises(ApiError, match="forbidden"):
            client.each_in(namespaces, "CacheCluster")
