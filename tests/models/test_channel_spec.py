import pytest

from chunkseg.models.channel_spec import ChannelSource, ChannelSpec


@pytest.mark.parametrize("prefix", ["", "mirror."])
@pytest.mark.parametrize(
    ("name", "source", "member"),
    [
        ("t1c", ChannelSource.MODALITY, "t1c"),
        ("score_map", ChannelSource.MODALITY, "score_map"),
        ("brain_depth_map", ChannelSource.MODALITY, "brain_depth_map"),
        ("atlas.bone", ChannelSource.ATLAS_VOLUME, "bone"),
        ("position.y", ChannelSource.ATLAS_GEOMETRY, "position.y"),
        ("brain_depth", ChannelSource.ATLAS_GEOMETRY, "brain_depth"),
        ("brain", ChannelSource.BRAIN_MASK, "brain"),
        ("depth", ChannelSource.SCALP_DEPTH, "depth"),
        ("score", ChannelSource.PROBABILITY, ""),
        ("score.oedema", ChannelSource.PROBABILITY, "oedema"),
    ],
)
def test_parse_identifies_source_and_member(prefix, name, source, member):
    spec = ChannelSpec.parse(prefix + name)
    assert (spec.name, spec.source, spec.member, spec.is_mirrored) == (
        prefix + name,
        source,
        member,
        bool(prefix),
    )
    assert spec.unmirrored == ChannelSpec.parse(name)
