from watchnext.core.settings.section import Section


class RolloutSettings(Section):
    pass


class ScheduleSettings(Section):
    pass
