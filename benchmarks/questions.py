"""Makes seeded short questions whose answers a program can check. The templates and lists are model-written."""

import calendar
import random
import re
from collections.abc import Callable
from typing import NamedTuple

# These two are lists of pairs, with a colon inside each pair and a space between pairs.
CAPITALS = (
    "France:Paris Japan:Tokyo Egypt:Cairo Canada:Ottawa Australia:Canberra Kenya:Nairobi Peru:Lima Norway:Oslo "
    "Poland:Warsaw Portugal:Lisbon Thailand:Bangkok Hungary:Budapest Ireland:Dublin Greece:Athens Austria:Vienna "
    "Cuba:Havana Iran:Tehran Finland:Helsinki Chile:Santiago Vietnam:Hanoi Ghana:Accra Nepal:Kathmandu Turkey:Ankara"
)
ELEMENTS = (
    "Fe:iron Au:gold Ag:silver Na:sodium K:potassium Pb:lead Cu:copper Sn:tin Hg:mercury Zn:zinc He:helium Ne:neon "
    "Ca:calcium Mg:magnesium Cl:chlorine Si:silicon W:tungsten Ni:nickel Li:lithium Pt:platinum U:uranium Ar:argon"
)
NAMES = ["Amara", "Boris", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun"]
COLOURS = ["red", "green", "blue", "yellow", "purple", "orange", "black", "white"]
ASK_FOR_NUMBER = " Reply with only the number."
ASK_FOR_WORD = " Reply with one word."


class Question(NamedTuple):
    """Holds a question and its right answer."""

    kind: str
    text: str
    answer: int | str
    wrong_words: tuple[str, ...] = ()  # Any of these would make a reply a list of guesses.

    def accepts(self, reply: str) -> bool:
        """Tells whether the reply's first sentence holds the answer. A number must be the last one in that sentence."""
        first_sentence = re.split(r"[.!](?:\s|$)", reply.strip())[0]
        if isinstance(self.answer, int):
            without_thousands_commas = re.sub(r"(?<=\d),(?=\d{3})", "", first_sentence)
            numbers = re.findall(r"-?\d+", without_thousands_commas)
            return bool(numbers) and numbers[-1] == str(self.answer)
        words = re.findall(r"\w+", first_sentence.lower())
        return self.answer.lower() in words and not any(word.lower() in words for word in self.wrong_words)


def addition(rng: random.Random) -> Question:
    a = rng.randrange(11, 500)
    b = rng.randrange(11, 100)
    return Question("addition", f"What is {a} + {b}?{ASK_FOR_NUMBER}", answer=a + b)


def subtraction(rng: random.Random) -> Question:
    a = rng.randrange(50, 100)
    b = rng.randrange(11, 50)
    return Question("subtraction", f"What is {a} - {b}?{ASK_FOR_NUMBER}", answer=a - b)


def multiplication(rng: random.Random) -> Question:
    a = rng.randrange(6, 30)
    b = rng.randrange(3, 10)
    return Question("multiplication", f"What is {a} * {b}?{ASK_FOR_NUMBER}", answer=a * b)


def story(rng: random.Random) -> Question:
    name = rng.choice(NAMES)
    owned = rng.randrange(5, 40)
    bought = rng.randrange(2, 20)
    text = f"{name} has {owned} stamps and buys {bought} more. How many stamps does {name} have now?{ASK_FOR_NUMBER}"
    return Question("story", text, answer=owned + bought)


def code(rng: random.Random) -> Question:
    values = rng.sample(range(10, 100), 4)
    return Question("code", f"What does this Python print?\nprint(max({values})){ASK_FOR_NUMBER}", answer=max(values))


def lookup(rng: random.Random) -> Question:
    names = rng.sample(NAMES, 4)
    rooms = dict(zip(names, rng.sample(range(100, 1000), 4), strict=True))
    asked = rng.choice(names)
    facts = " ".join(f"{name} is in room {room}." for name, room in rooms.items())
    return Question("lookup", f"{facts} Which room is {asked} in?{ASK_FOR_NUMBER}", answer=rooms[asked])


def reading(rng: random.Random) -> Question:
    names = rng.sample(NAMES, 3)
    cars = dict(zip(names, rng.sample(COLOURS, 3), strict=True))
    owner = rng.choice(names)
    facts = " ".join(f"{name}'s car is {colour}." for name, colour in cars.items())
    others = tuple(name for name in names if name != owner)
    return Question("reading", f"{facts} Whose car is {cars[owner]}?{ASK_FOR_WORD}", answer=owner, wrong_words=others)


def capital(rng: random.Random) -> Question:
    country, city = rng.choice(CAPITALS.split()).split(":")
    return Question("capital", f"What is the capital of {country}?{ASK_FOR_WORD}", answer=city)


def element(rng: random.Random) -> Question:
    symbol, name = rng.choice(ELEMENTS.split()).split(":")
    return Question("element", f"Which element has the symbol {symbol}?{ASK_FOR_WORD}", answer=name)


def sequence(rng: random.Random) -> Question:
    unit, names = rng.choice([("month", calendar.month_name[1:]), ("day", calendar.day_name[:])])
    index = rng.randrange(len(names))
    direction, step = rng.choice([("after", 1), ("before", -1)])
    text = f"Which {unit} comes just {direction} {names[index]}?{ASK_FOR_WORD}"
    return Question("sequence", text, answer=names[(index + step) % len(names)])


GENERATORS: list[Callable[[random.Random], Question]] = [
    addition,
    subtraction,
    multiplication,
    story,
    code,
    lookup,
    reading,
    capital,
    element,
    sequence,
]


def make_questions(seed: int, per_kind: int = 20) -> list[Question]:
    """Returns `per_kind` different questions of each kind."""
    rng = random.Random(seed)
    questions: list[Question] = []
    for generate in GENERATORS:
        by_text: dict[str, Question] = {}
        while len(by_text) < per_kind:
            question = generate(rng)
            by_text[question.text] = question
        questions += by_text.values()
    return questions
