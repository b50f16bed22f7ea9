"""Valid JSON documents with one part replaced by something of another shape."""

from hypothesis import strategies as st

KEYS = """type text content source url data image_url input_audio cache_control ttl tools max_uses max_tokens model name
thinking budget_tokens fallbacks thread edits trigger parts inlineData generationConfig max_output_tokens usage
error cost iterations input_tokens output_tokens choices delta tool_calls index id item output response candidates"""
WORDS = "text image document base64 url tool_use message fallback_message error web_search_20250305 gpt-4o compact 1h"

anything = st.recursive(
    st.sampled_from([None, True, False, 0, -1, 7, 2000, 10**30, 1.5, 1e300, "", "\ud83d", *WORDS.split()]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=6,
)


def mutated(document, data):
    containers = [document]
    for node in containers:
        children = node.values() if isinstance(node, dict) else node
        containers += [child for child in children if isinstance(child, dict | list) and child]
    node = containers[data.draw(st.integers(0, len(containers) - 1))]
    keys = [*node, data.draw(st.sampled_from(KEYS.split()))] if isinstance(node, dict) else range(len(node))
    node[data.draw(st.sampled_from(keys))] = data.draw(anything)
    return document
