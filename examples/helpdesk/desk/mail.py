from typing import Literal

from pydantic import BaseModel, Field


class Mail(BaseModel):
    plan: str
    body: str


class Routing(BaseModel):
    queue: Literal["access", "payments", "product"]
    hours: int = Field(ge=1, le=72)
    subject: str
