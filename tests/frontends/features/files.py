"""Pictures as the protocols carry them."""

import base64
import io


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(image, label="image/png"):
    return f"data:{label};base64,{base64.b64encode(png(image)).decode()}"


def linked(text, images):
    """TGI's `inputs` for a text that has a placeholder for each image."""
    for image in images:
        text = text.replace("<image>", f"![]({data_url(image, 'image/jpeg')})", 1)
    return text
