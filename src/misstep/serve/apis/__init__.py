"""The APIs that clients call. Each reads its request as an `Asked`, and writes a `Reply` in its own shape."""

from misstep.serve.apis.base import Api
from misstep.serve.apis.completions import Completions
from misstep.serve.apis.messages import Messages
from misstep.serve.apis.responses import Responses

APIS: dict[str, type[Api]] = {
    "/v1/chat/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
