from watchnext.core.settings.section import Section


class ServingSettings(Section):
    pass
