"""Logged conversations with the starter's library."""

import json


def user(text):
    return {"role": "user", "content": text}


def says(text):
    return {"role": "assistant", "content": text}


def calls(*made):
    """Each is an id, a name and its arguments."""
    listed = [
        {"id": key, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for key, name, arguments in made
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def result(key, value):
    return {
        "role": "tool",
        "tool_call_id": key,
        "content": value if isinstance(value, str) else json.dumps(value),
    }


def lending(name="Ben", title="Dune", member=2, slips=False):
    slip = [
        calls(("c0", "find_member", {"name": name.lower()})),
        result("c0", f"Error: no member is called {name.lower()}"),
    ]
    return [
        user(f"Lend {title} to {name}."),
        *(slip if slips else []),
        calls(("c1", "find_member", {"name": name})),
        result("c1", {"id": member}),
        calls(("c2", "lend_book", {"member": member, "title": title})),
        result("c2", "ok"),
        says("Done."),
    ]


def write_log(path, *lines):
    rows = ({"messages": line} if isinstance(line, list) else line for line in lines)
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path
