"""The web console. Its static files require no key, but its API requests do."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

router = APIRouter(include_in_schema=False)

_PAGE_DIRECTORY = Path(__file__).parents[1] / "page"
_THEME_PATH = Path(str(files("seqaudit.reports") / "templates" / "theme.css"))
_STATIC_FILES = {path.name: path for path in (*_PAGE_DIRECTORY.iterdir(), _THEME_PATH)}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    # A report opens as a blob, which inherits this policy and uses inline styles.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "connect-src 'self'; frame-src blob:; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def read_page() -> FileResponse:
    return await read_page_file("index.html")


@router.get("/page/{name}")
async def read_page_file(name: str) -> FileResponse:
    if name not in _STATIC_FILES:
        raise HTTPException(404)
    return FileResponse(_STATIC_FILES[name], headers=_HEADERS, media_type=_MEDIA_TYPES.get(_STATIC_FILES[name].suffix))
