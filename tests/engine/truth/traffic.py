"""Conversations that branch from shared system prompts, and queries close to them."""

from dataclasses import dataclass, field, replace

VOCABULARY = 150_000
LONGEST = 600  # a longer conversation is not continued, so that each fits the smallest cache
PLACEHOLDER = VOCABULARY  # the token of every image position
ADAPTERS, SALTS = [None, None, "sql", "legal"], [None, None, "tenant-1", "tenant-2"]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int] = field(default_factory=list)
    lora: str | None = None
    salt: str | None = None
    images: tuple[tuple[str, int, int], ...] = ()  # identifier, offset, length

    def extend(self, tokens):
        return replace(self, tokens=self.tokens + tokens)

    def cut(self, length):
        whole = tuple(image for image in self.images if image[1] + image[2] <= length)
        return replace(self, tokens=self.tokens[: max(length, 1)], images=whole)


class Traffic:
    def __init__(self, r, boundaries, keys):
        self.r, self.boundaries, self.keys = r, boundaries, keys
        self.systems = [self.turn(Prompt(self.words(20, 150))) for _ in range(3)]
        self.served = [(system, [], 0) for system in self.systems]  # prompt, reply, pod

    def words(self, least, most):
        return [self.r.randrange(VOCABULARY) for _ in range(self.r.randint(least, most))]

    def image(self, offset, length):
        return f"image-{length}-{self.r.randrange(2)}", offset, length

    def turn(self, prompt):
        prompt = prompt.extend(self.words(0, 30))
        if self.keys and self.r.random() < 0.4:
            length = self.r.choice([3, 9, 40])
            images = (*prompt.images, self.image(len(prompt.tokens), length))
            prompt = replace(prompt.extend([PLACEHOLDER] * length), images=images)
        return prompt.extend(self.words(1, 50))

    def rekey(self, prompt):
        """The same tokens, with one of the three kinds of key drawn again."""
        images = tuple(self.image(offset, length) for _, offset, length in prompt.images)
        keys = {"lora": self.r.choice(ADAPTERS), "salt": self.r.choice(SALTS), "images": images}
        return replace(prompt, **dict([self.r.choice(list(keys.items()))]))

    def edge(self, prompt):
        """The prompt cut close to a boundary, most often one of its last."""
        size = self.r.choice(self.boundaries)
        last = len(prompt.tokens) // size
        count = self.r.choice([last, max(last - 1, 0), self.r.randint(0, last)])
        return prompt.cut(count * size + self.r.choice([-1, 0, 0, 1, 1, 2, 3]))

    def draw(self):
        """A prompt derived from an earlier one, and the pod that served that one."""
        r = self.r
        age = int(r.expovariate(1 / r.choice([4, 20])))
        prompt, reply, pod = self.served[-1 - age % len(self.served)]
        whole, altered = prompt.extend(reply), list(prompt.tokens)
        spot = len(altered) - 1 - int(r.expovariate(1 / 25)) % len(altered)
        if altered[spot] != PLACEHOLDER:
            altered[spot] = r.randrange(VOCABULARY)
        choices = [
            *(self.turn(base) for base in (whole, whole, whole, prompt, r.choice(self.systems))),
            self.turn(whole.cut(r.randint(1, len(whole.tokens)))),
            self.turn(self.edge(whole)),
            *(self.edge(prompt), self.edge(whole), prompt, replace(prompt, tokens=altered)),
        ]
        drawn = r.choice(choices)
        if len(drawn.tokens) > LONGEST:
            drawn = self.turn(r.choice(self.systems))
        return self.rekey(drawn) if self.keys and r.random() < 0.25 else drawn, pod
