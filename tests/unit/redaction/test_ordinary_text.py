"""Code, listings and prose stay as they are, and the secrets that resemble them still go."""

import pytest

from benchmarks.redaction_fakes import fill

LISTING = ["def check(user, password):", "    if not password:", "        pass", "", "    n=1000,"]


@pytest.mark.parametrize(
    "text",
    [
        "**Authentication Methods:**\n- Log in with SSO",
        "* **Supported authentication flows**: three",
        "/home/.config/app/x and /home/lost+found",
        "An annual pass: $120. A ski pass: unlimited. Pass: $7.50",
        "import RewardToken from 0x9f8e7d6c5b4a3921",
        "The token is 0x<~h40>, on mainnet.",
        "Pin the `requests` library, then pass the `timeout` value, or pass `--verbose`.",
        "To keep it, pass keep_open=True or pass use_zip64.",
        "| suite | pass | fail |\n| unit | 12045 | 3 |",
        "self.user, self.password = credentials",
        "pw = pw[:-1]\ntoken = token[:32]",
        "const auth = !reply.headers",
        "pwd = (self.password.encode('utf-8'))",
        "def load(key: PKCS12PrivateKeyTypes, private_key: ed25519.Ed25519PrivateKey):",
        "handlers = {\n  otp: askAgain,\n}",
        "options.apiKey = args[++i];",
        "colours[key] = ansi256ToHex(value);",
        "- [OAuth Authentication (Optional)](#oauth-authentication-optional)",
        "- **API key priority**: the variable wins",
        "const token = `aaa.${payload}.bbb`;",
        'store.getApiKey("openai")',
        '  1658\t    "ssl_password",\n  1659\t    "ssl_check",',
        "Client(address, authkey=authkey)",
        "user_pass = '%s:%s' % pair",
        "await ask.password('Password:')",
        "token = r'(?:[a-z0-9]{12})+'",
        "Bad activity token: android.os.BinderProxy@2bd79ce",
        "HostKeyAlgorithms sk-ecdsa-sha2-nistp256@openssh.com",
        "{'password': {'type': 'string', 'minLength': 8}} is the schema",
    ],
)
def test_it_stays(redactor, text):
    text = fill(text).value
    assert redactor.redact(text) == text


@pytest.mark.parametrize("form", ["{:6}\t{}", "{}:{}", "{:6}→{}", "{} | {}"])
@pytest.mark.parametrize("first", [1, 1200])
def test_a_numbered_listing_stays(redactor, form, first):
    text = "\n".join(form.format(number, line) for number, line in enumerate(LISTING, first))
    assert redactor.redact(text) == text


@pytest.mark.parametrize(
    "template",
    [
        "user: bob pass: <pw>",
        "user = bob, password = <pw>",
        'token = "<h32>是',
        "the ssh pass is <pw>",
        "my pin is <d6>",
        "self.password = '<pw>'",
        "**Password: <pw>**",
        "private_key = 0x<h64>",
        "    12\tpassword = '<pw>'",
        "Password:\n  <d6>",
    ],
)
def test_a_secret_in_a_like_place_goes(redactor, template):
    for seed in range(5):
        case = fill(template, seed)
        assert not case.leaks(redactor.redact(case.value))
