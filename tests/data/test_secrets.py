import json
import random
import string

import pytest

from misstep.data.redaction import Redactor

RNG = random.Random(0)


def made_up(length, letters=string.ascii_letters + string.digits):
    return "".join(RNG.choices(letters, k=length))


S, HEX = "q7" + made_up(14), made_up(32, "0123456789abcdef")
IN_PLACE = [
    "Cookie: theme=dark; sessionid=@",
    "Set-Cookie: sid=@; Path=/; HttpOnly",
    "curl --cookie 'auth=@' https://shop.example",
    "postgres://app:@@db.example:5432/shop",
    "redis://:@@cache.example/0",
    "Server=db;User Id=sa;Password=@;",
    "Driver=x;Uid=sa;Pwd=@;",
    "AccountName=shop;AccountKey=@;",
    "https://files.example/a.pdf?X-Amz-Signature=@&x=1",
    "https://files.example/a.pdf?sv=2024&sig=@",
    "https://shop.example/reset?token=@",
    "curl -u ana:@ https://shop.example",
    "mysql -u root -p@ shop",
    "sshpass -p @ ssh box",
    "deploy --password @ --now",
    "export DB_PASSWORD=@",
    "PGPASSWORD='@' psql",
    "SLACK_TOKEN=@",
    "Authorization: Basic @",
    "X-Api-Key: @",
    "<password>@</password>",
    "CREATE USER ana IDENTIFIED BY '@'",
    "my password is @",
    '{\\"client_secret\\": \\"@\\"}',
    {"headers": [{"name": "Authorization", "value": "@"}]},
    {"cookies": {"sid": "@"}},
    {"passphrase": "@"},
    ["server", "--token", "@"],
]
BY_FORM = [
    f"npm_{made_up(36)}",
    f"SG.{made_up(22)}.{made_up(43)}",
    f"gsk_{made_up(52)}",
    f"hvs.{made_up(95)}",
    f"shpat_{HEX}",
    f"dapi{HEX}",
]
HARMLESS = [
    {"token": "USDC", "max_tokens": 50, "next_page_token": "abc123def", "authorization": "approved"},
    {"has_password": True, "password": "required", "session_id": "s-1042", "key": "PROJ-12"},
    "Reset the password: it has expired. The secret is out.",
    "password: required",
    "docker run -u 1000:1000 -p 8080:80 shop",
    "https://shop.example:8443/orders?key=price&page_token=abc123def",
    f"commit {HEX}{HEX[:8]} and order 550e8400-e29b-41d4-a716-446655440000",
    {"cookie": "chocolate chip"},
]


def cleaned(value):
    (redactor := Redactor(personal=False)).learn(value)
    return redactor.clean(value)


@pytest.mark.parametrize("form", IN_PLACE, ids=str)
def test_a_secret_is_known_by_where_it_stands(form):
    text = json.dumps(cleaned(json.loads(json.dumps(form).replace("@", S, 1))))
    assert S not in text and "[secret" in text


@pytest.mark.parametrize("key", BY_FORM, ids=lambda key: key[:3])
def test_a_providers_key_is_known_by_its_form(key):
    assert cleaned(f"Use {key} for this.") == "Use [secret1] for this."


@pytest.mark.parametrize("value", HARMLESS, ids=range(len(HARMLESS)))
def test_a_harmless_value_stays(value):
    assert cleaned(value) == value
