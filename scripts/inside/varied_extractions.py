"""Twenty extractions, with strings, decimals, lists and optional keys.

A model wrote them. Stock serves all of their schemas.
"""

from typing import Any

TEXT, WHOLE, NUMBER, FLAG = (
    {"type": name} for name in ("string", "integer", "number", "boolean")
)
TEXTS, NUMBERS = ({"type": "array", "items": each} for each in (TEXT, NUMBER))


def record(optional: str = "", **fields: Any) -> dict[str, Any]:
    """An object as pydantic writes it. `optional` names keys, with spaces between."""
    required = [name for name in fields if name not in optional.split()]
    return {"type": "object", "properties": fields, "required": required}


EXTRACTIONS = {
    "Maria Lopez, 34, is a nurse in Denver.": record(
        name=TEXT, age=WHOLE, job=TEXT, city=TEXT
    ),
    "The UltraBook 14 costs $1299.50 and is in stock.": record(
        product=TEXT, price=NUMBER, in_stock=FLAG
    ),
    "Invoice INV-2041 from Acme Corp is for 482.75 euros.": record(
        "note", invoice_id=TEXT, vendor=TEXT, total=NUMBER, note=TEXT
    ),
    "User jsmith has the roles admin and editor.": record(username=TEXT, roles=TEXTS),
    "Pancakes take 20 minutes, and need flour, milk and eggs.": record(
        dish=TEXT, minutes=WHOLE, ingredients=TEXTS
    ),
    "In Oslo it is -3.5 degrees, with light snow.": record(
        "humidity", city=TEXT, temperature=NUMBER, conditions=TEXT, humidity=NUMBER
    ),
    "Flight BA117 goes from London to New York.": record(
        "gate", flight=TEXT, origin=TEXT, destination=TEXT, gate=TEXT
    ),
    "Frank Herbert published Dune in 1965.": record(
        title=TEXT, author=TEXT, year=WHOLE
    ),
    "Write to Tom Baker at tom.baker@example.com.": record(
        "phone", name=TEXT, email=TEXT, phone=TEXT
    ),
    "Sensor A7 read 21.4, 21.9 and 22.3.": record(sensor=TEXT, readings=NUMBERS),
    "I love this kettle, it boils fast! 4.5 stars.": record(
        sentiment={"enum": ["positive", "neutral", "negative"]}, rating=NUMBER
    ),
    "The Eiffel Tower is at latitude 48.8584 and longitude 2.2945.": record(
        place=TEXT, location=record(latitude=NUMBER, longitude=NUMBER)
    ),
    "Anna and Raj have a budget review in room 12.": record(
        "room", topic=TEXT, attendees=TEXTS, room=WHOLE
    ),
    "The login page crashes on Safari. This is urgent.": record(
        "browser", summary=TEXT, priority={"enum": ["low", "high"]}, browser=TEXT
    ),
    "AAPL closed at 189.37, up 1.2 percent.": record(
        ticker=TEXT, close=NUMBER, change_percent=NUMBER
    ),
    "Ken bought 2 pens and 3 notebooks.": record(
        customer=TEXT,
        items={"type": "array", "items": record(name=TEXT, quantity=WHOLE)},
    ),
    "Ship it to 42 Elm Street, Springfield, 62704.": record(
        "country", street=TEXT, city=TEXT, zip_code=TEXT, country=TEXT
    ),
    "Take 2.5 mg of ramipril once a day.": record(
        drug=TEXT, dose_mg=NUMBER, frequency=TEXT
    ),
    "Inception is a thriller with Leonardo DiCaprio and Tom Hardy.": record(
        "year", title=TEXT, genre=TEXT, cast=TEXTS, year=WHOLE
    ),
    "Globex seeks a remote data analyst who knows SQL and Python.": record(
        "salary", company=TEXT, role=TEXT, remote=FLAG, skills=TEXTS, salary=NUMBER
    ),
}
"""Each text's schema."""
