"""Every study runs at its quick size, and has a full-size table with the same columns."""

import pytest

from ccnn.studies.runner import list_studies, published, reproduce


@pytest.mark.parametrize("name", list_studies())
@pytest.mark.slow
def test_reproduce_quick_has_shipped_columns_and_resumes(name, tmp_path):
    table = reproduce(name, quick=True, folder=tmp_path, progress=False)
    assert len(table) and (tmp_path / f"{name}-quick.csv").exists()
    assert set(table.columns) <= set(published(name).columns)
    assert published(name).attrs["environments"][0]["torch"]
    assert reproduce(name, quick=True, folder=tmp_path, progress=False).equals(table)
