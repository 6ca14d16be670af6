"""Seeded short questions, each with a check that a program can make. The templates and lists are model-written."""

import calendar
import random
import re
from typing import NamedTuple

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
NUMBER, WORD = " Reply with only the number.", " Reply with one word."


class Question(NamedTuple):
    kind: str
    text: str
    answer: int | str
    wrong: tuple[str, ...] = ()  # words that would make a reply a list of guesses

    def accepts(self, reply: str) -> bool:
        """A number must be the last one in the reply's first sentence. A word must be in that sentence."""
        sentence = re.split(r"[.!](?:\s|$)", reply.strip())[0]
        if isinstance(self.answer, int):
            return re.findall(r"-?\d+", re.sub(r"(?<=\d),(?=\d{3})", "", sentence))[-1:] == [str(self.answer)]
        words = re.findall(r"\w+", sentence.lower())
        return self.answer.lower() in words and not any(word.lower() in words for word in self.wrong)


def _pair(rng, pairs):
    return rng.choice(pairs.split()).split(":")


def addition(rng):
    a, b = rng.randrange(11, 500), rng.randrange(11, 100)
    return f"What is {a} + {b}?{NUMBER}", a + b


def subtraction(rng):
    a, b = rng.randrange(50, 100), rng.randrange(11, 50)
    return f"What is {a} - {b}?{NUMBER}", a - b


def multiplication(rng):
    a, b = rng.randrange(6, 30), rng.randrange(3, 10)
    return f"What is {a} * {b}?{NUMBER}", a * b


def story(rng):
    name, had, got = rng.choice(NAMES), rng.randrange(5, 40), rng.randrange(2, 20)
    return f"{name} has {had} stamps and buys {got} more. How many stamps does {name} have now?{NUMBER}", had + got


def code(rng):
    values = rng.sample(range(10, 100), 4)
    return f"What does this Python print?\nprint(max({values})){NUMBER}", max(values)


def lookup(rng):
    rooms = dict(zip(rng.sample(NAMES, 4), rng.sample(range(100, 1000), 4), strict=True))
    asked, facts = rng.choice(list(rooms)), " ".join(f"{name} is in room {room}." for name, room in rooms.items())
    return f"{facts} Which room is {asked} in?{NUMBER}", rooms[asked]


def reading(rng):
    cars = dict(zip(rng.sample(NAMES, 3), rng.sample(COLOURS, 3), strict=True))
    asked, facts = rng.choice(list(cars)), " ".join(f"{name}'s car is {colour}." for name, colour in cars.items())
    others = tuple(name for name in cars if name != asked)
    return f"{facts} Whose car is {cars[asked]}?{WORD}", asked, others


def capital(rng):
    country, city = _pair(rng, CAPITALS)
    return f"What is the capital of {country}?{WORD}", city


def element(rng):
    symbol, name = _pair(rng, ELEMENTS)
    return f"Which element has the symbol {symbol}?{WORD}", name


def sequence(rng):
    unit, names = rng.choice([("month", calendar.month_name[1:]), ("day", calendar.day_name[:])])
    at, (side, step) = rng.randrange(len(names)), rng.choice([("after", 1), ("before", -1)])
    return f"Which {unit} comes just {side} {names[at]}?{WORD}", names[(at + step) % len(names)]


def make_questions(seed: int, each: int = 20) -> list[Question]:
    """`each` different questions of each of ten kinds."""
    rng, questions = random.Random(seed), []
    for kind in (addition, subtraction, multiplication, story, code, lookup, reading, capital, element, sequence):
        made = {}
        while len(made) < each:
            question = Question(kind.__name__, *kind(rng))
            made[question.text] = question
        questions += made.values()
    return questions
