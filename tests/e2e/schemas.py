"""JSON Schemas for the tests: a list with every keyword that is enforced, and a maker of random ones."""

import datetime
import decimal
import enum
import ipaddress
import uuid
from typing import Annotated, Any, Literal

import pydantic


def closed(required=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
    }


def array(items, **more):
    return {"type": "array", "items": items, **more}


def string(**keywords):
    return {"type": "string", **keywords}


INTEGER, BOOLEAN = {"type": "integer"}, {"type": "boolean"}
TREE = closed(["v"], v=BOOLEAN, kids=array({"$ref": "#"}, maxItems=2))
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"]

SCHEMAS = [
    {},
    {"type": "object"},
    {"type": ["string", "null", "number"]},
    closed(größe=string(), 大小={"enum": ["é", "🙂", 'a"\\/\n', None, 1.5, [1], {"a": 1}]}),
    closed([], a=INTEGER, b=BOOLEAN, c={"const": "c"}) | {"minProperties": 1, "maxProperties": 2},
    closed(["a", "unlisted"], a=BOOLEAN, never=False),
    closed(a=BOOLEAN) | {"additionalProperties": INTEGER},
    closed([], é=BOOLEAN) | {"additionalProperties": INTEGER, "propertyNames": {"pattern": "^[éa]$"}},
    {
        "type": "object",
        "patternProperties": {"^a": INTEGER, "^.?b$": BOOLEAN},
        "additionalProperties": False,
        "minProperties": 1,
    },
    {
        "type": "object",
        "additionalProperties": BOOLEAN,
        "propertyNames": {"enum": ["x", "y"]},
        "maxProperties": 1,
    },
    TREE,
    {"$defs": {"a/b c": {"type": "integer", "minimum": 0}}, "$ref": "#/$defs/a~1b%20c", "maximum": 9},
    {
        "allOf": [
            closed(a={"type": "number", "minimum": 2}),
            closed(a={"type": "integer", "maximum": 4}, b=BOOLEAN),
        ]
    },
    {"type": "integer", "minimum": 10, "anyOf": [{"maximum": 12}, {"multipleOf": 100}]},
    {
        "enum": ["a", "bb", "ccc", 1, 5, 7.5, None],
        "type": ["string", "integer"],
        "maxLength": 2,
        "minimum": 2,
    },
    {"oneOf": [string(), INTEGER, array(BOOLEAN)]},
    closed([], a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"type": "integer", "exclusiveMinimum": -17.5, "exclusiveMaximum": 230},
    {"type": "integer", "minimum": 9007199254740993, "maximum": 2**64 - 1},
    {"type": "integer", "multipleOf": 7, "minimum": 1},
    {"type": "integer", "multipleOf": 15, "minimum": -1000, "maximum": 100000},
    {"type": "number", "minimum": 0, "maximum": 1},
    {"type": "number", "exclusiveMinimum": -0.25, "exclusiveMaximum": 0.001},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1.7e308},
    {"type": "integer", "format": "int32"},
    {"type": "number", "minimum": 99999999990, "exclusiveMaximum": 1e11},
    {"oneOf": [{"oneOf": [closed(k={"const": 1}), closed(k={"const": 2})]}, closed(k={"const": 3})]},
    {"enum": [f"{word} {i}" for word in ("é", "è", "item") for i in range(4000)]},
    string(format="hostname", maxLength=253),
    string(minLength=3, maxLength=5),
    string(minLength=1, maxLength=300),
    string(pattern="^[^a]{2}$"),
    string(pattern='^é.\\S["\\\\]\\W\\D$'),
    string(pattern="\\d-", maxLength=6),
    string(pattern="^a$|^(b[c-z])+$", minLength=2, maxLength=6),
    string(pattern="^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$"),
    *(string(format=name) for name in FORMATS),
    array(INTEGER, minItems=2, maxItems=3),
    {
        "type": "array",
        "prefixItems": [BOOLEAN, string(maxLength=1)],
        "items": INTEGER,
        "minItems": 1,
        "maxItems": 4,
    },
    {"type": "array", "prefixItems": [BOOLEAN, INTEGER], "items": False},
    array({"enum": ["a", "b", "c", "a"]}, uniqueItems=True, minItems=2),
]


class Colour(enum.Enum):
    RED = "rouge é"
    BLUE = "青"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, pydantic.Field(ge=1, le=9)] = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Owner(pydantic.BaseModel):
    """Has a description."""

    model_config = pydantic.ConfigDict(extra="forbid")
    name: Annotated[
        str, pydantic.Field(min_length=1, max_length=8, pattern=r"^[A-Z][a-zé]*$", examples=["Zoé"])
    ]
    colour: Annotated[Colour, pydantic.Field(description="Beside a $ref")]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    score: Annotated[float, pydantic.Field(gt=0, lt=1)] | None


class Collections(pydantic.BaseModel):
    pair: tuple[int, bool]
    colours: set[Colour]
    counts: dict[Colour, pydantic.NonNegativeInt]
    steps: Annotated[list[Annotated[int, pydantic.Field(multiple_of=5, ge=0)]], pydantic.Field(max_length=2)]
    anything: Any = None


class Formats(pydantic.BaseModel):
    day: datetime.date
    moment: datetime.datetime
    id: pydantic.UUID4
    any_id: uuid.UUID
    host: ipaddress.IPv4Address
    secret: pydantic.SecretStr


class Loose(pydantic.BaseModel):
    """Pydantic asks more of these than their schemas say."""

    price: decimal.Decimal
    site: pydantic.HttpUrl


MODELS = [Owner, Collections, Formats]


def random_schema(rng, depth=0):
    """Keywords are mixed with no regard to sense, so that some schemas contradict themselves."""

    def inner():
        return random_schema(rng, depth + 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def count():
        return rng.randint(0, 3)

    def bound():
        return rng.choice([-20, -1.5, 0, 0.25, 1, 3, 100])

    flat = {
        "type": lambda: rng.sample(
            ["null", "boolean", "integer", "number", "string", "array", "object"], rng.randint(1, 2)
        ),
        "enum": lambda: rng.sample([None, True, 0, 1, 2.5, "", "a", "é", "ab"], 4),
        "pattern": lambda: rng.choice(["^a", "b$", "^[a-cé]*$", "^\\d{1,2}$"]),
        "multipleOf": lambda: rng.choice([2, 3]),
        "required": lambda: rng.sample("abé", rng.randint(0, 2)),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound),
        **dict.fromkeys(
            ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"], count
        ),
    }
    nested = {
        "properties": lambda: {key: inner() for key in rng.sample("abé", 2)},
        "patternProperties": lambda: {rng.choice(["^a", "b"]): inner()},
        **dict.fromkeys(["items", "additionalProperties", "propertyNames"], inner),
        **dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], several),
    }
    if depth > 0 and rng.random() < 0.1:
        return rng.random() < 0.5
    schema = {name: flat[name]() for name in rng.sample(sorted(flat), rng.randint(0, 3))}
    if rng.random() < 0.4:
        schema["type"] = flat["type"]()
    return schema | {
        name: nested[name]() for name in rng.sample(sorted(nested), rng.randint(0, max(0, 3 - 2 * depth)))
    }
