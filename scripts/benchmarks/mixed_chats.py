"""The job of whole_job.py: four kinds of chat about each of 16 topics. A model wrote the texts."""

import random
from typing import Any

# A question, and notes that answer it.
TOPICS = [
    (
        "Why does bread dough rise, and what can go wrong?",
        "Yeast feeds on the sugars in flour and gives off carbon dioxide. Kneading builds a net of gluten "
        "that traps the gas in small bubbles. A cold kitchen slows the yeast, while water that is too hot "
        "kills it. Dough that is left too long collapses, because the net tears.",
    ),
    (
        "How should I plan a week of hiking in the mountains?",
        "Choose stages of no more than six hours, and keep one day free for bad weather. Book the huts early "
        "in summer. Carry a paper map, a warm layer and two litres of water. Storms tend to build in the "
        "afternoon, so cross the high passes before noon. Tell someone at home which route you will take, "
        "and when you expect to be back.",
    ),
    (
        "What is a database index, and when does it hurt?",
        "An index is a sorted copy of some columns, with pointers to the full rows. It lets a query find a "
        "few rows without reading the whole table. Every insert and update must change the index as well, so "
        "a table with many indexes is slow to write.",
    ),
    (
        "Explain how the tides work.",
        "The Moon pulls harder on the near side of the Earth than on the far side, which stretches the "
        "oceans into two bulges. The Earth turns under them, so most coasts see two high tides a day. When "
        "the Sun lines up with the Moon, the range is larger. The shape of a bay can multiply it further.",
    ),
    (
        "Give me advice for my first job interview.",
        "Read about the company and prepare two questions of your own. Think of three short stories that "
        "show how you solved a problem. Arrive ten minutes early. If you do not know an answer, say so, and "
        "describe how you would find out.",
    ),
    (
        "How do I grow tomatoes on a balcony?",
        "Tomatoes need six hours of sun and a pot of at least twenty litres. Plant them deep after the last "
        "frost, and tie the stem to a cane. Water the soil in the morning and keep the leaves dry. Feed them "
        "every week once the first flowers open. Uneven watering makes the fruit split, and small bush "
        "varieties cope best with wind. Pick the last green ones in autumn and ripen them indoors.",
    ),
    (
        "Describe how the printing press changed Europe.",
        "Before movable type, a scribe needed months to copy one book. Presses spread from Mainz to more "
        "than two hundred towns within fifty years. Books became cheap enough for merchants and students, "
        "spelling grew more regular, and pamphlets carried new ideas faster than rulers could ban them.",
    ),
    (
        "What are good habits for saving money?",
        "Move a fixed sum to a separate account on the day that you are paid. Write down what you spend for "
        "a month, and cancel what you do not use. Pay off costly debts first.",
    ),
    (
        "How do vaccines train the immune system?",
        "A vaccine shows the body a harmless piece of a germ, or the instructions for making one. White "
        "blood cells learn its shape and produce antibodies that fit it. Some of them remain for years as "
        "memory cells. When the real germ arrives they respond within days, often before it causes illness.",
    ),
    (
        "Compare electric cars with petrol cars.",
        "An electric car costs more to buy but less to run, since its motor wastes little energy and has few "
        "parts that wear. It is quiet and has no exhaust. Charging takes longer than filling a tank, and the "
        "range drops in winter. Making the battery causes emissions, which are usually won back after a few "
        "years of driving. People without a driveway depend on public chargers, whose prices vary widely.",
    ),
    (
        "How can I learn to play the guitar as an adult?",
        "Practise for twenty minutes each day instead of two hours at the weekend. Start with four open "
        "chords and a song that you like. Use a metronome, and play slowly enough to make no mistakes. Sore "
        "fingertips harden within a month.",
    ),
    (
        "Tell me about the life of a honey bee colony.",
        "A colony has one queen, tens of thousands of workers and, in summer, a few hundred drones. Young "
        "workers clean cells and feed the larvae, and older ones fly out for nectar and pollen. They point "
        "each other to flowers by dancing. In winter they form a cluster and live on their stored honey.",
    ),
    (
        "Why should a software team write automated tests?",
        "Tests find a mistake minutes after it is made, when it is still cheap to fix. They let people "
        "change old code without fear, and they record what that code is meant to do. Slow or unreliable "
        "tests are soon ignored, so they need care too.",
    ),
    (
        "What can I do to sleep better?",
        "Get up at the same time every day, and go outside in the morning light. Avoid coffee after lunch "
        "and heavy meals late in the evening. Keep the bedroom dark, cool and quiet. If you lie awake for "
        "long, read in another room until you feel tired again.",
    ),
    (
        "How does a volcano form and erupt?",
        "Rock melts deep underground where plates pull apart, or where one sinks beneath another. The melt "
        "is lighter than its surroundings, so it rises and collects in a chamber. Gas comes out of it as the "
        "pressure falls. Runny lava lets the gas escape and flows gently, but sticky lava holds it until the "
        "mountain bursts. Small earthquakes and swelling ground often give some weeks of warning.",
    ),
    (
        "Suggest ways for a small town library to attract visitors.",
        "Stay open on two evenings a week, and drop the fines for children. Offer a homework club, a "
        "language cafe and help with online forms. Lend tools and games as well as books. Ask the people who "
        "never come what would bring them in.",
    ),
]
FOLLOW_UPS = [
    "Could you go through that again in more detail, step by step?",
    "Thanks. What else should a beginner know about this?",
    "Now list five common misunderstandings about it, and correct each one.",
]


def chats() -> list[tuple[list[dict[str, Any]], int]]:
    """Each chat's messages, and the length of its answer.

    The system messages are short, so that next to nothing is saved by an engine that reuses prefixes.
    """
    found = []
    for index, (question, notes) in enumerate(TOPICS):
        claim = notes.split(". ")[0]
        more_notes = "\n\n".join(TOPICS[(index + later) % len(TOPICS)][1] for later in range(1 + index % 2))
        for system, turns in [
            ("Be helpful.", [question]),
            ("You teach.", [f"{claim}. Explain this to a child at length, with examples."]),
            ("Be thorough.", [question, notes, FOLLOW_UPS[index % len(FOLLOW_UPS)]]),
            ("You write well.", [f"{more_notes}\n\nWrite a lively newsletter article from these notes."]),
        ]:
            messages = [{"role": "system", "content": system}]
            messages += [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
            found.append(messages)
    rng = random.Random(0)
    rng.shuffle(found)
    return [(messages, min(128, max(8, round(rng.lognormvariate(3.7, 0.6))))) for messages in found]
