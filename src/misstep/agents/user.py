"""The user's side of a conversation, played by `roles.user` from the task's `user` text."""

from misstep.agents.transcript import Question, Transcript
from misstep.types.episode import Episode
from misstep.types.messages import ASSISTANT, SYSTEM, USER, Message

GOODBYE = "###STOP###"
INSTRUCTIONS = (
    "You play a person who is talking to an assistant. Write only that person's next message, in a sentence "
    "or two. Give what the assistant asks for, and make up nothing that is not written below. Once the "
    f"assistant has done what you want, or cannot do it, write only {GOODBYE}\n\nThe person:\n"
)
MOST_REPLIES, REPLY_TOKENS = 30, 256


class SimulatedUser:
    def __init__(self, description: str) -> None:
        self._description = description

    async def reply(self, transcript: Transcript, episode: Episode, words: str) -> str:
        """Return the user's answer to the agent's words, or nothing if the conversation is over."""
        replies = sum(turn.role == USER for turn in episode.turns)
        if not (self._description and transcript.joins(USER)) or replies >= MOST_REPLIES:
            return ""
        # The endpoint writes as the assistant, so the two sides change places. It sees no calls or results.
        sides = {USER: ASSISTANT, ASSISTANT: USER}
        heard = [Message(ASSISTANT, "How can I help?"), *episode.messages, Message(ASSISTANT, words)]
        prompt = [{"role": SYSTEM, "content": INSTRUCTIONS + self._description}]
        prompt += [{"role": sides[m.role], "content": m.text} for m in heard if m.role in sides and m.text]
        turn = await transcript.ask(Question(USER, [prompt], REPLY_TOKENS, None, continues=True))
        return turn.text.replace(GOODBYE, "").strip()  # Last words may still hold a confirmation.
