from watchnext.core.settings.section import Section


class DataSettings(Section):
    pass
