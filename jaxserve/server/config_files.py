from jaxserve.files import read_bytes as read_bytes
from jaxserve.files import read_text as read_text
