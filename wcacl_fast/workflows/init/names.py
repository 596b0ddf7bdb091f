"""What the name of a column suggests. A name counts by its last word, as in `ticket_id` or `sentence1`."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ID = _words("id qid uid uuid guid idx index key url link number no nr num ref nummer numéro número")
PERSON = _words(
    "customer client user username author sender recipient requester reporter assignee agent owner patient "
    "contact person name surname account email mail phone telephone mobile ip thread conversation session "
    "cust from to tel kunde kundennummer telefon cliente usuario utilisateur nom nombre "
    "company organisation organization org firma employer vendor supplier merchant seller buyer tenant "
    "member student speaker reviewer"
)
OF_NAMES = _words("first last full given family middle screen display file")
ADDRESS = _words("address street adresse anschrift straße dirección")
DATE = _words("date time timestamp datetime created updated year month day datum fecha")
LABEL = _words("label labels target class")
CLASS = LABEL | _words(
    "category categories code type intent topic team tag tags sentiment emotion department queue "
    "kategorie klasse catégorie categoría"
)
SCALE = _words("score rating stars urgency priority severity similarity grade level")
QUANTITY = _words(
    "price cost amount total refund revenue salary value count age minutes hours days duration weight "
    "preis betrag prix montant precio"
)
TEXT = _words("text sentence question answer query title subject body content")
HEADING = _words("subject title headline summary heading betreff titel objet titre asunto título")
DOCUMENT = HEADING | _words(
    "text body content description details message narrative abstract article review comment feedback "
    "beschreibung nachricht inhalt descripción mensaje"
)
ASKING = _words("question query prompt premise hypothesis claim instruction anchor source")
AFTERWARDS = _words(
    "reply response resolution solution answer note notes agent staff internal antwort réponse respuesta"
)
SENTENCE = _words("sentence sent satz phrase")
TOOLS = _words("annotator lead_time agreement _input_hash _task_hash _view_id _timestamp")


def words_of(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return [word for word in re.findall(r"[^\W\d_]+", spaced.lower()) if word not in ("at", "on")]


def stem_of(name: str) -> str:
    """Gives what `text_a` and `text_b` share, or `Labels` and `Labels.1`."""
    return " ".join(word for word in words_of(name) if word not in ("a", "b", "left", "right"))
