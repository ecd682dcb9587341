"""The one setting that bounds events and receipts by age."""

from pydantic import BaseModel, ConfigDict, Field


class RetentionSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    retention_days: float | None = Field(
        default=None,
        ge=0.0001,
        le=36_500,
        description="Days that events, receipts and runs' rows are kept. Daily totals stay. Default: for ever.",
    )

    @property
    def retention_ms(self) -> int | None:
        return None if self.retention_days is None else round(self.retention_days * 86_400_000)
