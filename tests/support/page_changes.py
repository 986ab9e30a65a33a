"""Short pages on which one fact changes, each with a question that the change gives a new answer."""

from typing import NamedTuple


class Change(NamedTuple):
    title: str
    lines: str  # `{}` marks the fact
    question: str
    old: str
    new: str
    newer: str

    def text(self, fact):
        return self.lines.format(fact)


CHANGES = [
    Change(
        "Aria kettle",
        "Aria kettle\nA steel kettle that holds 1.7 litres and boils in four minutes.\nPrice: ${}\nShips in two days.",
        "What is the price of the kettle?",
        "49",
        "35",
        "62",
    ),
    Change(
        "Town council",
        "Council backs new library\nThe council met on Monday. It approved a budget of {} million euros for the new "
        "library, which will stand beside the station. Work starts in spring.\nThe mayor called it a good day.",
        "How large is the budget for the library?",
        "12",
        "18",
        "25",
    ),
    Change(
        "Departures",
        "Departures\nFlight\tTo\tGate\nLH 410\tOslo\tA3\nBA 772\tLisbon\t{}\nAF 905\tRome\tC9",
        "Which gate does the flight to Lisbon leave from?",
        "B14",
        "D27",
        "E31",
    ),
    Change(
        "Weather in Bergen",
        "Weather in Bergen\nTemperature\n{} degrees\nWind\nLight, from the west\nSky\nCloudy",
        "What is the temperature?",
        "14",
        "21",
        "17",
    ),
    Change(
        "Your order",
        "Your order\nOne desk lamp, paid by card.\nIt will be delivered on {}.\nSomebody must be at home to sign.",
        "On which day will my order be delivered?",
        "Tuesday",
        "Friday",
        "Saturday",
    ),
    Change(
        "Jazz night",
        "Jazz night\nThe Harbour Quartet plays at the old mill.\nThere are {} tickets left.\nThe doors open at seven.",
        "How many tickets are left?",
        "86",
        "23",
        "11",
    ),
    Change(
        "Login fails on Safari",
        "Login fails on Safari\nThe button does nothing after the last update.\nAssigned to: {}\nPriority: high",
        "Who is this bug assigned to?",
        "Maria",
        "Kenji",
        "Olga",
    ),
    Change(
        "Sales dashboard",
        "Sales dashboard\nVisitors today: 5210\nOrders today: {}\nRefunds today: 7\nAll shops are open.",
        "How many orders were there today?",
        "340",
        "415",
        "498",
    ),
]
