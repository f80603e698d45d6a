"""`generate`: a folder of labelled images."""

from epsball.results.kinds.base import Printed, Report


class GenerationReport(Report):
    why_no_page = "holds generated images, which have no report. See samples.png."

    def figures(self) -> list[Printed]:
        run = self.summary
        return [f"Kept {run['images']} of {run['drawn']} images. By class: {run['class_counts']}"]
